"""Prompts made of numbers, with a block for every token, so that expected figures are exact."""

from array import array
from itertools import count

from milepost.core.prompt import Prompt
from milepost.core.request import RoutingRequest, Usage

_tickets = count(1)


def text(name, length):
    """`length` tokens that no other name has."""
    start = 1 + 1_000_000 * (int.from_bytes(name.encode()) % 4001)
    return list(range(start, start + length))


def prompt(tokens, **positions):
    keys = array("I", [0, *tokens]).tobytes()
    return Prompt(keys, array("I", range(len(tokens) + 1)), **positions)


def request_for(tokens, **positions):
    return RoutingRequest(prompt(tokens, **positions))


def prefill(mirror, request, cached=None, output=0, hint=None):
    """Put one request through a mirror. The ticket serves as the clock."""
    ticket = next(_tickets)
    mirror.begin(ticket, request, hint, ticket)
    mirror.finish(ticket, Usage(request.prompt.tokens, output, cached), ticket)


def reuse(mirror, tokens, **positions):
    return mirror.match(request_for(tokens, **positions))[0].reuse
