"""One file or folder for each framework, applied by `ebbtide run` and `ebbtide.install()`.

They keep the framework's own pipes, and send tickets down them in place of arrays. Not public.
"""
