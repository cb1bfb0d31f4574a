"""What operators see and do: the admin API, its dashboard, and the checks of `milepost doctor`.

`routes` is the one table of the API, and `schemas` what it takes and gives. A *chain* is the API's name for a session.
"""
