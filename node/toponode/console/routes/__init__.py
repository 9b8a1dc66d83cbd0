"""The console's HTTP routes.

Paths, form fields and query parameters are public interfaces, so a parameter whose Python name
differs has an `alias`. FastAPI derives an OpenAPI operation ID from a route's `name`, which
defaults to the function's name, and publishes the function's docstring as the description.
"""
