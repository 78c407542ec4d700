"""What this machine has, within the limits set on this process."""
