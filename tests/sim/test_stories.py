"""A failure names its seed. `python -m tests.sim.run SEED 1 -v` tells that story step by step."""

import pytest

from tests.sim.volume_story import VolumeStory


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 200))])
def test_a_random_story_ends_well(seed):
    VolumeStory(seed).play()


def test_a_seed_tells_the_same_story_each_time():
    stories = [VolumeStory(7), VolumeStory(7)]
    for story in stories:
        story.play()
    assert stories[0].sim.starts and stories[0].sim.starts == stories[1].sim.starts
