"""This process: its job, its forks, its role, and what it tells the user."""
