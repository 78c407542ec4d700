"""What the planner says: reasons, alternatives, refusals, and the plan as text or JSON."""
