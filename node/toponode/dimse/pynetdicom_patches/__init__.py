"""Subclasses of pynetdicom's internals. No other package may use pynetdicom's private names.

Unpatched, pynetdicom buffers a PDU or a data set of any size, and polls each connection about
1,000 times a second. These subclasses enforce size limits, and block until there is work.

pyproject.toml pins pynetdicom's minor version. Before raising it, run
tests/integration/test_pynetdicom_hooks.py, which checks that each private name still takes effect.
"""
