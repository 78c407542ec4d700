"""Planning for a Ray cluster, built on the planner for one machine."""
