"""What the tasks that match a distribution have in common."""
