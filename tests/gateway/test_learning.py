"""What an attempt says about the backend."""

import pytest

from milepost.core.request import Candidate, Lease, RoutingRequest
from milepost.dialects import Reply
from milepost.dialects.replies import read_timings
from milepost.gateway.phases.learn import Timing, usage_of
from tests.support.prompts import prompt, text


@pytest.mark.parametrize(("counted", "generated", "believed"), [(600, 10, 5), (150, 10, 20)])
def test_output_is_scaled_like_its_estimated_prompt(counted, generated, believed):
    lease = Lease.of(1, RoutingRequest(prompt(text("ping", 300)), exact=False), Candidate(), 0.0)
    reply = Reply(prompt_tokens=counted, output_tokens=generated)
    assert usage_of(lease, reply, Timing(0.0, 0.0, 1.0, 1.0, streamed=False)).output == believed


@pytest.mark.parametrize(("timings", "first_token"), [({"predicted_ms": 2000}, 4.4), ({"predicted_ms": "2"}, 0.4)])
def test_an_unstreamed_first_token_includes_the_wait_inside_the_engine(timings, first_token):
    lease = Lease.of(1, RoutingRequest(prompt(text("ping", 300))), Candidate(), 0.0)
    reply = Reply()
    read_timings(reply, {"timings": {"prompt_ms": 400, "predicted_n": 100, **timings}})
    usage = usage_of(lease, reply, Timing(0.0, 0.0, 6.4, 6.4, streamed=False))
    assert usage.first_token == pytest.approx(first_token)
