"""From what the user typed to a plan with its commands, and that plan as text or JSON."""
