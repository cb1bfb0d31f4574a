"""Conversations whose system prompt changes, in each dialect."""

RULES = "You are a careful agent.\nNever delete a file.\n\n<env>\n{}\nPlatform: linux\n</env>\nAnswer in English."
MONDAY = RULES.format("Today is Monday")
TUESDAY = RULES.format("Today is Tuesday")
WEDNESDAY = RULES.format("Today is Wednesday")
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


def fields_of(dialect, system, *said, **more):
    """Return a request in which the user and the model take turns. Anything but a string is an item already."""
    items = []
    for index, item in enumerate(said):
        if isinstance(item, str):
            item = {"role": ("user", "assistant")[index % 2], "content": item}
        items.append(item)
    if dialect == "messages":
        return {"model": "mock", "system": system, "messages": items, **more}
    if dialect == "responses":
        return {"model": "mock", "instructions": system, "input": items, **more}
    return {"model": "mock", "messages": [{"role": "system", "content": system}, *items], **more}
