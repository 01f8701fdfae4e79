"""Every number that a verdict turns on. docs/reference.md has those that a user meets.

Errors are relative L2 unless a line says otherwise. Limits on effort, such as the most builds of a
search, stand beside their code. The floor for underflow is in `_runners/comparison.py`, which
repro.py embeds.
"""

# The significant bits of a computation. FP32 and FP64 sums lose a few to their order, and a GPU's
# fast exp, erf and tanh lose more.
FP64_BITS, FP32_BITS, GPU_FP32_BITS, TF32_BITS, BF16_BITS = 51, 22, 14, 11, 8
# The noise of a probe is this many bits coarser than the target's rounding.
COARSER_BITS = 2
# Ties are rare, so a model with steps gets more noise: a flip on the target must show there too.
STEP_BITS = 18
# A DFT's error is a share of its largest result. The reference's is about 2**-17 at 400 points.
BITS_LOST_IN_A_TRANSFORM = 4

# The default tolerance: so many units in the last place, and no less than the second figure.
TOLERATED_ULPS, LEAST_TOLERANCE = 10, 1e-4
# The largest single error, as a share of the largest value, may be this many times as much.
PEAK_TOLERANCE_FACTOR = 4
# Polygraphy's value for whichever of atol and rtol is not given.
DEFAULT_ATOL_AND_RTOL = 1e-5
DEFAULT_MIN_SCORE = 0.99

# A part of an output lies so many octaves below the values above it, and holds this share of all.
# Single values are held to more than slices, which the small end of a bell curve is not.
PART_OF_SLICES, PART_OF_VALUES = (4, 1 / 128), (6, 1 / 8)
# With this many empty octaves above it, a part of any share counts, but too few values are chance.
PART_GAP, FEWEST_VALUES_APART = 8, 4
# A part with no gap often comes from cancellation, and may be this many times as noisy.
PART_SLACK = 10

# Rounding explains up to this many times a value's largest move in a probe; more in a part.
ROUNDING_MARGIN, PART_ROUNDING_MARGIN = 2, 4
# A group of probes reaches this many times as far as they lie apart.
GRAINS_IN_A_GROUP = 8
# Beside a pole, a value may be off by this many times its size: about all that FP32 can resolve.
LOST_VALUE = 2**20
# An error of this many times a probe's is not worth another probe.
FAR_BEYOND_NOISE = 16
# A node is ill-conditioned if its result moves this many times as far as its operands.
AMPLIFICATION = 16
# A probe has flipped the same value if it is nearer to the target's by this factor.
SAME_FLIP = 0.1
# With default tolerances, an error this small that rounding explains is no failure at all.
HARMLESS_ROUNDING = 0.05

# Later nodes amplify an error, so a smaller model need keep only this share of the first one.
KEPT_SHARE = 0.1
# Approximations of exp, erf and tanh are off by this much in absolute terms, where zero is right.
APPROXIMATION_ERROR = 1e-6

# The builds to spend on a runtime whose builds can differ, unless --repeats is given.
DEFAULT_REPEATS = 4
# Once checks disagree, a sequential test weighs "fails at the model's rate" against "fails
# spuriously". These are its rates, and its odds. The best was picked for its luck, so needs more.
ASSUMED_RATE, RAREST_RATE, SPURIOUS_RATE = 0.7, 0.2, 0.1
ACCEPT_ODDS, CONFIRM_ODDS = 1e3, 1e7
# Where builds can differ, the written repro has to fail so often: if it is the whole model and has
# always failed, and otherwise. One from an unfinished search also has to in this share of builds.
FAILURES_OF_A_STEADY_MODEL, FAILURES_OF_A_REPRO, LEAST_FAILING_SHARE = 2, 3, 1 / 4
# A replay goes on until missing a failure that comes and goes every time is this unlikely.
MISS_CHANCE = 0.01

# Attribution: a move of the output that is nothing, and two that are alike. The real error is 1.
NEGLIGIBLE_MOVE, CLOSE_MOVE = 0.02, 0.3
# How many times the error may hold the nodes' move: as seen in place, and as seen in a cut.
HELD_IN_PLACE, HELD_FROM_A_CUT = (0.25, float("inf")), (0.8, 1.25)
# That is no chance if their cosine is this high, or this many standard deviations above zero.
CLEAR_COSINE, CLEAR_DEVIATIONS = 0.7, 4

# Against the float model: what a sound conversion stays below. 0.45 is a cosine of 0.9.
ORDINARY_FP16_LOSS, ORDINARY_QUANTISED_LOSS = 0.05, 0.45
# A smaller loss still counts if this share of it comes from a place that is this wrong itself.
BROKEN_PLACE_SHARE, BROKEN_PLACE = 0.5, 0.3
# Small values are always noisy, so a part must be this wrong, and hold this share of the values.
LOST_PART, LEAST_LOST_PART = 0.7, 1 / 8
# A place is confirmed if it gives this share of the loss alone, or takes it along when put right.
TELLING_SHARE = 0.25

# Experiments: with extra outputs, an error within this factor is the same.
SAME_DRIFT = 2
# A tie at a Quantize can fall either way, but no more than this share of the values lies on one.
MOST_TIES = 0.1

# Other inputs give other values, so a tensor this many times below FP16's limit is not safe either.
HEADROOM = 4
# Other inputs round otherwise too, so `fix` gives up precision only to this share of the tolerance.
FIX_MARGIN = 0.8
# A change is needed, even within the tolerance, if without it the error grows by this factor.
MOST_ERROR_GROWTH = 1.5
# A conversion that passes anyway may take so much longer, if its error falls by this share.
PRICE_OF_ACCURACY, GAIN_IN_ACCURACY = 0.1, 0.2
# A smaller gain in latency is within the noise of the measurement.
LEAST_SPEED_GAIN = 0.02
