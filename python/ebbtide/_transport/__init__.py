"""Messages through somebody else's pipe, with tickets in place of their large parts."""
