"""What the user of a Compose file does, through its published port."""

import json
from contextlib import suppress
from http.client import HTTPConnection

from rig.kubernetes import eventually
from rig.servers import LOOPBACK

ADMIN_KEY = "sesame"
API_KEY = "abracadabra"
USER_KEY = "hocus-pocus"
CHAT = "/v1/chat/completions"


def call(path, body=None, key=None):
    """Return the response to a GET, or with a body to a POST."""
    headers = {"Content-Type": "application/json", "Connection": "close"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    connection = HTTPConnection(LOOPBACK, 8800)
    if body is None:
        connection.request("GET", path, headers=headers)
    else:
        connection.request("POST", path, json.dumps(body), headers)
    return connection.getresponse()


def admin(path, body=None):
    with call(f"/admin/{path}", body, ADMIN_KEY) as response:
        assert response.status == 200, response.read()
        return json.load(response)


def chat(messages):
    """Return the backend that has answered, and the share of the prompt that it says it had cached."""
    with call(CHAT, {"messages": messages, "max_tokens": 4}, API_KEY) as response:
        assert response.status == 200, response.read()
        timings = json.load(response)["timings"]
    print(f"{timings['cache_n']} tokens were cached, and {timings['prompt_n']} prefilled")
    return response.headers["x-milepost-backend"], timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"])


def is_ready():
    with suppress(OSError), call("/readyz") as response:
        return response.status == 200
    return False


def up(project, *flags):
    project.compose("up", "--detach", *flags)
    eventually(is_ready)


def until_logged(project, text, times=1):
    eventually(lambda: project.compose("logs", "milepost").count(text) >= times)
