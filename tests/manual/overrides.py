"""The manual's examples that are skipped or shortened. All others run as written.

Each key is a regular expression for the start of a command or Python block. A key that matches no example fails a test.
"""

import re

SKIP_REASONS = {
    r"make ": "CI runs `make test`, and test_demo.py runs the demo",
    r"pip install |scripts/install-": "installs from the network",
    r"faceverify fetch_data ": "downloads or needs a complete data set; the download tests use a local server",
    r"caffe train .*-gpu |torchrun ": "needs GPUs or several machines; test_distributed.py uses CPUs",
    r"faceverify benchmark (?!.*--saved)": "needs the alternatives and an idle machine; its tests run tiny cases",
    r"python benchmarks/": "needs complete data sets, and replaces a recorded result",
    r"faceverify reproduce .*(VGG_FACE|mobilefacenet)": "needs third-party weights",
    r"faceverify reproduce .*--paper siamese": "needs identities with 30 images; the experiments' tests run it",
    r"faceverify train_landmarks ": "needs the teacher model; test_landmark_training.py runs the command",
}

# Appended to the example's arguments, which they override. The first matching pattern applies.
EXTRA_ARGUMENTS = {
    r"faceverify prepare_data .*--people": "--people 8 --width 0.06 --fc 16",
    r"faceverify prepare_data ": "--width 0.06 --fc 16",
    r"faceverify mine_pairs ": "--width 0.125 --fc 16 --max-iterations 2",
    r"faceverify train_detector ": "--trees 2 --positives 200 --negatives 200 --views 4",
    r"faceverify reproduce (?!.*--(rebuild|model|dry-run|paper siamese))": (
        "--scale tiny --epochs 0.3 --paper cbvgg --skip vgg half centre improved"
    ),
}

# Upper limits on the fields of a solver and its net.
MAX_TRAINING_VALUES = {"max_iter": 2, "test_interval": 2, "test_iter": 1, "batch_size": 4}

# The `make_nets` arguments for the temporary clone's prototxt/. A full-size caffemodel would take a gigabyte.
MAKE_NETS_ARGUMENTS = "--width 0.06 --fc 16"


def find_pattern(example, table):
    """Return the first key of `table` that matches `example`, or None."""
    return next((pattern for pattern in table if re.match(pattern, example.text)), None)
