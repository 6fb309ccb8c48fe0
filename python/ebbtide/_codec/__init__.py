"""Turns a value into *parts*: a pickle, and the buffers that it takes out of band.

`table.py` has a reducer for each type whose bytes are worth taking out. Every pickler uses that
table, with a `Packer` for what differs between them. The extension keeps the parts in its one
container, and unpickles them.
"""
