from milepost.scheduler.fair_queue import FairQueue, Place


def join(line, clients, backend="X"):
    """Gives those that had to leave."""
    places = (Place(client, line.round_for(client, [backend]), backend) for client in clients)
    return [ousted for place in places if (ousted := line.join(place))]


def serve(line, backend="X"):
    line.leave(first := next(place for place in line if place.backend == backend))
    return first.client


def test_clients_take_turns():
    join(line := FairQueue(100), "aaaaabbc")
    assert "".join(place.client for place in line) == "aabcabaa"


def test_a_stream_of_newcomers_does_not_starve_a_later_round():
    line = FairQueue(100)
    join(line, "z", backend="stuck")
    join(line, "aaaa")
    served = []
    for newcomer in range(20):
        join(line, [newcomer])
        served.append(serve(line))
    assert served.count("a") == 4


def test_in_a_full_line_the_greediest_client_gives_way_until_shares_are_even():
    join(line := FairQueue(4), "aaaa")
    last = list(line)[-1]
    ousted = join(line, "bbba")
    assert ousted[0] is last
    assert [place.client for place in ousted] == ["a", "a", "b", "a"]
    assert sorted(place.client for place in line) == ["a", "a", "b", "b"]


def test_a_line_with_no_room_refuses_everyone():
    assert len(join(FairQueue(0), "ab")) == 2


def test_a_request_that_moves_to_another_backend_keeps_its_turn():
    join(line := FairQueue(100), "a", backend="X")
    join(line, "bc", backend="Y")
    first, *_, last = line
    line.move(first, "Y")
    assert (line.count_ahead(first, "Y"), line.count_ahead(last, "Y"), list(line.by_backend)) == (0, 2, ["Y"])
