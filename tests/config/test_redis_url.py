import pytest

from milepost.config.redis_url import RedisAddress, read_redis_url


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("cache", RedisAddress((("cache", 6379),))),
        (
            "valkeys://ann:p%40ss@[::1]:7000/2/",
            RedisAddress((("::1", 7000),), tls=True, database=2, username="ann", password="p@ss"),
        ),
        ("redis://:a/b@c@cache", RedisAddress((("cache", 6379),), password="a/b@c")),
        (
            "redis+sentinel://a,b:1/main/3?sentinel-password=x",
            RedisAddress((("a", 26379), ("b", 1)), "sentinel", group="main", database=3, sentinel_password="x"),
        ),
        ("redis+cluster://a:1,b:2", RedisAddress((("a", 1), ("b", 2)), "cluster")),
    ],
)
def test_each_form_of_redis_url_is_parsed(url, address):
    assert read_redis_url(url) == address


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("reddis://:hush@a", "did you mean redis"),
        ("redis://:hush@a,b", "several hosts"),
        ("redis://:hush@a:port", "HOST:PORT"),
        ("redis://:hush@[::1", "in brackets"),
        ("redis://:hush@::1]", "in brackets"),
        ("redis://:hush@::1", "in brackets"),
        ("redis://:hush@[cache]:1", "in brackets"),
        ("redis://:hush@[]", "in brackets"),
        ("redis://:hush@two words", "HOST:PORT"),
        ("redis+sentinel://:hush@a", "name the primary"),
        ("redis+cluster://:hush@a/1", "database 0"),
        ("rediss://:hush@a?cafile=x", "ca-file"),
    ],
)
def test_a_wrong_redis_url_is_explained_without_its_password(url, says):
    with pytest.raises(ValueError, match=says) as raised:
        read_redis_url(url)
    assert "hush" not in str(raised.value)
