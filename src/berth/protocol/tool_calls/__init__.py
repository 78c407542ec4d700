"""Tool calls and reasoning, as models write them in their output text."""
