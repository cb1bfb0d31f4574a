"""Share the ledger between replicas through one log of changes in Redis.

- `shared` is the `State`. It decides which changes wait for Redis, and which are urgent.
- `follower` makes the exchanges, and `replica` joins the log before them and after any error.
- `outbox` holds the changes that Redis has yet to confirm.
- `own_leases` knows which of this replica's leases the others still believe in.
- `reader` applies what other replicas wrote.
- `log` calls the script in `log.lua`, over a client from `connection`.

The terms:

- A *position* is an entry's number in the log, and the *head* is the last position.
- An *epoch* is one life of the log. *Seeding* starts a new one from one replica's ledger.
- An *exchange* is one call in which a replica reads the new entries and appends its own.
- A replica's *period* is the time after its last exchange for which its leases hold.
- A *scope* is something that a lease relies on: one backend, or the store's files. Redis *grants*
  a lease only if none of its scopes has changed since the position at which it was decided.
"""
