"""What a sweep stores: its plan, its records, and their ranking. Nothing here runs."""
