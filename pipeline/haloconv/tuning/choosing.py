"""Chooses the count of each channel of each step with `iterations: auto`, once for all of a job's images."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

from haloconv.evaluating.cores import free_cores
from haloconv.steps.deconvolution.auto import AutoChannel, Choice, ChoiceKey, Choices, auto_channels, with_choices
from haloconv.steps.fitted import FittedSteps
from haloconv.tuning.sampled_image import SampledImage, SourceReader
from haloconv.tuning.samples import SAMPLES, Tiling, find_samples
from haloconv.tuning.search import Curve, search
from haloconv_workers.core.cache import Cache

_OPEN_READERS = 16
"""The most images that are open at once."""


class Chosen(NamedTuple):
    choices: Choices
    curves: dict[ChoiceKey, Curve]
    """The curve of each choice that was made now."""


def auto_numbers(steps: FittedSteps) -> set[int]:
    """The numbers of the steps that still need their counts."""
    return {channels[0].step.number for channels in auto_channels(steps).values()}


def _tilings(
    images: Sequence[SampledImage], number: int, earlier: Choices
) -> dict[ChoiceKey, tuple[AutoChannel, list[Tiling]]]:
    """For each channel of one step, its boxes in each image that has it. `earlier` has the counts of earlier steps."""
    readers: Cache[SourceReader] = Cache(_OPEN_READERS)

    def open_reader(index: int, node: int) -> SourceReader:
        image = images[index]
        return readers.get(index, lambda: SourceReader(image._replace(steps=with_choices(image.steps, earlier)), node))

    found: dict[ChoiceKey, tuple[AutoChannel, list[Tiling]]] = {}
    for index, image in enumerate(images):
        for node, channels in auto_channels(image.steps).items():
            for channel in (own for own in channels if own.step.number == number):
                tiling = Tiling(channel, image.steps.grids[channel.source], functools.partial(open_reader, index, node))
                found.setdefault(channel.key, (channel, []))[1].append(tiling)
    return found


def _choose_one(pool: Executor, cores: int, own: tuple[AutoChannel, list[Tiling]]) -> tuple[Choice, Curve]:
    channel, tilings = own
    found = search(find_samples(tilings, pool), channel.step.algorithm, pool, cores)
    return Choice(*channel.key, channel.label, found.iterations, found.basis), found.curve


def choose(images: Sequence[SampledImage], known: Choices = (), numbers: Collection[int] | None = None) -> Chosen:
    """The counts of the steps with these numbers, by default of all. Those that are `known` are not chosen again.

    The samples run side by side on the cores, whose number doesn't change the result.
    """
    if numbers is None:
        numbers = {number for image in images for number in auto_numbers(image.steps)}
    choices = {choice.key: choice for choice in known}
    curves = {}
    for number in sorted(numbers):
        tilings = _tilings(images, number, tuple(choices.values()))
        missing = [own for key, own in tilings.items() if key not in choices]
        # The cores are only counted here, so that a statistic of the whole volume can still have them all.
        with free_cores() as cores:
            channels_at_once = max(1, min(len(missing), cores // SAMPLES))
        with ThreadPoolExecutor(cores, "haloconv") as pool, ThreadPoolExecutor(channels_at_once) as channels:
            choose_one = functools.partial(_choose_one, pool, cores // channels_at_once)
            try:
                for choice, curve in channels.map(choose_one, missing):
                    choices[choice.key], curves[choice.key] = choice, curve
            finally:
                # After an error or an interrupt, this ends the other searches at their next count.
                pool.shutdown(cancel_futures=True)
    return Chosen(tuple(choices.values()), curves)


def log_choices(choices: Choices) -> None:
    """Log the counts, for a caller that gets no plan. A count that the samples didn't settle is a warning."""
    logger = logging.getLogger("haloconv")
    for choice in choices:
        if choice.warning:
            logger.warning(choice.warning)
        else:
            logger.info(f"{choice.label}: iterations: auto took {choice.iterations}.")
