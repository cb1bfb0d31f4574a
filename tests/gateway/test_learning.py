"""What an attempt says about the backend."""

import pytest

from milepost.cache.mirror import Ask, Offer
from milepost.dialects import Reply
from milepost.gateway.exchange import Attempt
from milepost.gateway.learning import report
from milepost.routing.choice import Bid, Demand
from milepost.routing.cost import Cost
from milepost.state.claims import Claim
from milepost.store.plan import Progress
from tests.support.prompts import prompt, text


@pytest.mark.parametrize(("counted", "generated", "believed"), [(600, 10, 5), (150, 10, 20)])
def test_a_reply_is_scaled_like_its_estimated_prompt(counted, generated, believed):
    demand = Demand(Ask(prompt(text("ping", 300)), exact=False))
    claim = Claim.of(1, demand, Bid("A", Offer(), Cost(), 0, ready=True), 0.0)
    reply = Reply(prompt_tokens=counted, output_tokens=generated)
    attempt = Attempt(claim, sent=0.0, status=200, first_byte=1.0, reply=reply)
    assert report(attempt, Progress(), 0.0, 1.0).outcome.reply == believed
