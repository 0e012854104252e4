"""Which checks run on how many ranks."""

import pytest

from .launcher import assert_passes


def checks(shards, dtensor):
    named = (("shard_checks", shards), ("dtensor_checks", dtensor))
    return [f"{__package__}.{module}:{name}" for module, names in named for name in names.split()]


WORLDS = {
    2: checks(
        "logits linear epilogue divergences top_classes trouble_on_one_rank memory plain_path collectives "
        "disagreements harmless_differences different_cards sampled gradient_contract out_of_rank_order compiled",
        "dtensor_logits dtensor_head data_parallel",
    ),
    3: checks("logits linear trouble_on_one_rank empty_shard top_classes", "dtensor_logits dtensor_head"),
    4: checks("", "two_dimensions"),
}


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("world", "check"), [(world, check) for world, every in WORLDS.items() for check in every])
def test_ranks(world, check):
    assert_passes(world, check, WORLDS[world])
