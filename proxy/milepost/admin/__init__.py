"""What operators see and do: the admin API, its dashboard, and the checks of `milepost doctor`.

`routes` is the one table of the API, and `schemas` has what it takes and returns. The OpenAPI
document publishes the docstrings of the schemas and of the routes' handlers.

A *chain* is the API's name for a session.
"""
