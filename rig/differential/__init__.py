"""The differential test: the same day is played directly and through Milepost, and the two are compared.

A *day* is a set-up, some overlapping conversations, and some *incidents*, all drawn from a seed. A conversation is a
row of *asks*. An ask is one request's body, which the client may need several *attempts* to have answered. Each *arm*
plays the day on a paced llama-server of its own, and leaves a *record* of what the clients and the engine saw.

| Module | Job | Pure |
|---|---|---|
| `day`, `record` | The values. | yes |
| `drawing`, `talk`, `bodies` | Draw a day from a seed, and write its requests in each dialect. | yes |
| `stage` | Starts an arm's servers, and brings about the incidents. | |
| `player` | Sends the asks as a client would. | |
| `engine_log` | Reads what the engine really did from its log. | yes |
| `judge`, `waits` | Compare the two records. | yes |
"""
