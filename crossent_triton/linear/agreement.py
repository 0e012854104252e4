"""Ranks that share a vocabulary must follow one plan, even if their cards or their heads' addresses differ.

Each says how it would plan alone, and all take what every one of them can do.
"""

from typing import NamedTuple

from ..core.call import Call
from .cards import Card
from .distributed import Place, sharded_place
from .head import Head
from .routes import ROUTES, Route, library_route
from .strategies import GENERAL_STRATEGY, STRATEGIES, Strategy

# None stands for a call that was not traced, and so may take any strategy.
TRACED_STRATEGIES = (None, *STRATEGIES)


class Proposal(NamedTuple):
    card: Card
    route: type[Route]  # the preferred one
    can_read: bool  # whether that route can read the head where it lies
    strategy: type[Strategy] | None  # the one that the call was traced for


def as_words(proposal: Proposal) -> tuple[int, ...]:
    card, route, can_read, strategy = proposal
    return ROUTES.index(route), can_read, TRACED_STRATEGIES.index(strategy), *card


def from_words(words: list[int]) -> Proposal:
    route, can_read, strategy, *card = words
    return Proposal(Card(*card), ROUTES[route], bool(can_read), TRACED_STRATEGIES[strategy])


def agreed(call: Call[Head], own: Proposal, must_match: tuple[object, ...]) -> tuple[Place, Proposal]:
    """This rank's classes, and the proposal that all ranks will follow."""
    place, shard = sharded_place(call, as_words(own), must_match)
    every = [from_words(words) for words in shard.proposals]
    same_kernels = all(each.route is own.route and each.card.arch == own.card.arch for each in every)
    all_have_classes = shard.vocabulary - place.vocabulary < shard.narrowest
    return place, Proposal(
        card=Card(*map(min, zip(*[each.card for each in every], strict=True))),
        route=own.route if same_kernels else library_route(call.request),
        can_read=all_have_classes and all(each.can_read for each in every),
        strategy=own.strategy if all(each.strategy is own.strategy for each in every) else GENERAL_STRATEGY,
    )
