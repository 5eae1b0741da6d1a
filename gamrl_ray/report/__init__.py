"""Tables, figures and the page, from a plan and its records alone."""
