"""`ebbtide ray tenants`, the isolation benchmark."""
