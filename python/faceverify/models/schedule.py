"""Training schedules: batch size, iteration count, learning-rate drops, and test and snapshot intervals."""

import math
from dataclasses import dataclass

DEFAULT_EPOCHS = 17  # the paper's 300,000 batches of 120, over its 2.17 million images
MIN_DEFAULT_ITERATIONS = 1500  # VGG without normalisation learns little in fewer updates
MIN_DEFAULT_BATCH_SIZE = 32
# With sequential reading, the classifier has always seen the current image's identity less often than the others. With
# few images per identity, that bias shrinks the backbone's features about as strongly as the labels train them.
MIN_SEQUENTIAL_IMAGES_PER_IDENTITY = 20
LR_DROP_FRACTIONS = (0.8, 0.95)  # of the iteration count, in `compute_schedule`


@dataclass(frozen=True)
class Schedule:
    """A training schedule, with the CB-VGG paper's defaults.

    The learning rate is divided by 10 at each iteration in `drops`.
    """

    batch_size: int = 120
    iterations: int = 300_000
    drops: tuple[int, ...] = (100_000, 200_000)
    test_batch_size: int = 120
    test_iterations: int = 1000
    test_interval: int = 10_000
    snapshot_interval: int = 20_000
    draws_at_random: bool = False
    # Not in the paper. If most classes have no images, all samples' gradients are aligned and the updates overshoot.
    clip_gradients: float | None = 10


def compute_schedule(
    train_count: int, val_count: int, identity_count: int, epochs: float | None, batch_size: int | None
) -> Schedule:
    """Return the schedule for `train_count` and `val_count` images of `identity_count` identities.

    `epochs` and `batch_size` default to the paper's values, except that a very short run gets smaller batches.
    """
    sample_count = train_count * (epochs or DEFAULT_EPOCHS)
    if batch_size is None:
        batch_size = int(sample_count / MIN_DEFAULT_ITERATIONS) // 8 * 8
        batch_size = min(max(batch_size, MIN_DEFAULT_BATCH_SIZE), Schedule.batch_size)
    iterations = math.ceil(sample_count / batch_size)
    if epochs is None:
        iterations = max(iterations, MIN_DEFAULT_ITERATIONS)
    test_iterations = math.ceil(val_count / batch_size)
    test_interval = math.ceil(iterations / 10)
    if iterations >= 100:
        iterations = 10 * test_interval  # so that the last iteration is tested
    return Schedule(
        batch_size=batch_size,
        iterations=iterations,
        drops=tuple(sorted({math.ceil(fraction * iterations) for fraction in LR_DROP_FRACTIONS})),
        test_batch_size=math.ceil(val_count / test_iterations),
        test_iterations=test_iterations,
        test_interval=test_interval if iterations >= 100 else iterations,
        snapshot_interval=2 * test_interval if iterations >= 100 else iterations,
        clip_gradients=None,  # a classifier sized to the data set has no empty classes
        draws_at_random=train_count < MIN_SEQUENTIAL_IMAGES_PER_IDENTITY * identity_count,
    )
