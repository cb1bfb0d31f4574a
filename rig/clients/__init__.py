"""This package runs real clients: Claude Code, Codex and OpenCode.

A *script* says what the model answers at each step of a *session*, which is one user's work on one project.
Each client runs two sessions against a backend that follows the script, and really runs the tools that it is told to.
The requests that it sent are a *recording*. A recording is replayed on llama-server once for each *arm*: directly, or
through Milepost. Recordings hold the prompts of the clients' makers, so none is kept in this repository.

`recipes` runs OpenCode, Aider, Qwen Code, pi and Continue in another way: as docs/clients.md tells a user to.
"""
