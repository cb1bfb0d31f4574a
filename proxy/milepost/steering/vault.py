"""Which engines can use each other's files, and how large those files are."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count

from xxhash import xxh3_64_hexdigest

SAME_LOGPROB = 0.01  # calling equal weights different only costs sharing; the reverse would change answers
SHRINKS_BELOW = 0.995
PROVEN_WHOLE = 2048  # tokens; most sliding windows have wrapped by then, and a later save unmasks the others
MOST_SAMPLES = 16


@dataclass(frozen=True, slots=True)
class Weights:
    """Nothing that an engine reports tells apart two models of one shape, so their answers to a fixed prompt do."""

    shape: str
    answer: tuple[tuple[int, float], ...] = ()  # the likeliest next tokens, with their log-probabilities

    def match(self, other: "Weights") -> bool:
        return (self.shape, len(self.answer)) == (other.shape, len(other.answer)) and all(
            mine[0] == theirs[0] and abs(mine[1] - theirs[1]) <= SAME_LOGPROB
            for mine, theirs in zip(self.answer, other.answer, strict=True)
        )


@dataclass(frozen=True, slots=True)
class Sizes:
    """A file grows by `per_token` until a sliding window wraps, and more slowly after that."""

    base: int
    per_token: float
    samples: tuple[tuple[int, int], ...] = ()  # of tokens and bytes, ascending; only those off the straight line
    whole_to: int = 0  # the longest file that held the state of every token

    def at_most(self, tokens: int) -> int:
        line = self._line(tokens)
        excess = max((size - self._line(length) for length, size in self.samples), default=0)
        if excess > 0:  # the engine adds something of its own, such as its checkpoints
            return line + excess
        bounds = (size + int(self.per_token * max(tokens - length, 0)) + 1 for length, size in self.samples)
        return min([line, *bounds])

    def is_whole(self, tokens: int, size: int) -> bool:
        return self._line(tokens) * SHRINKS_BELOW <= size <= self._line(tokens) / SHRINKS_BELOW

    def learn(self, tokens: int, size: int) -> "Sizes":
        if self.is_whole(tokens, size) and size <= self._line(tokens):
            return replace(self, whole_to=max(self.whole_to, tokens))
        samples = sorted({**dict(self.samples), tokens: size}.items())
        if len(samples) > MOST_SAMPLES:
            del samples[min(range(1, len(samples) - 1), key=lambda at: samples[at + 1][0] - samples[at - 1][0])]
        whole_to = max(self.whole_to, tokens) if self.is_whole(tokens, size) else self.whole_to
        return replace(self, samples=tuple(samples), whole_to=whole_to)

    @property
    def partial(self) -> bool:
        """Some file was not simply the state of each token."""
        return not all(self.is_whole(*sample) for sample in self.samples)

    def _line(self, tokens: int) -> int:
        return self.base + int(self.per_token * tokens) + 1


@dataclass(frozen=True, slots=True)
class Vault:
    """An engine belongs to a vault if it gives the same answer and can restore the vault's marker file."""

    id: str
    weights: Weights
    sizes: Sizes
    rewinds: bool = False  # a short history can be taken back to any token
    marker_bytes: int = 0  # 0 where engines cannot be tried, and each has a vault of its own
    members: tuple[str, ...] = ()  # backends that have reached the folder, whatever they run now

    @property
    def marker(self) -> str:
        return marker_name(self.id)

    @property
    def seems_trimmable(self) -> bool:
        return self.rewinds and not self.sizes.partial

    @property
    def trimmable(self) -> bool:
        """One file serves every prefix of its conversation."""
        return self.seems_trimmable and self.sizes.whole_to >= PROVEN_WHOLE

    def fresh_name(self, taken: Collection[str]) -> str:
        """The lowest free one, so that names stay within a pool as large as the most files ever held."""
        return next(name for index in count() if (name := f"milepost-{self.id}-{index}.bin") not in taken)


def marker_name(vault: str) -> str:
    return f"milepost-{vault}-marker.bin"


def vault_id(weights: Weights, founder: str, taken: Collection[str]) -> str:
    """Not random, so that files which a lost catalogue left behind are overwritten in time."""
    model = xxh3_64_hexdigest(repr((weights.shape, [token for token, _ in weights.answer])).encode())[:8]
    ids = (model + xxh3_64_hexdigest(founder.encode(), seed=number)[:4] for number in count())
    return next(each for each in ids if each not in taken)
