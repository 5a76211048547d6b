"""The coefficients of each explicit Runge-Kutta method."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Tableau:
    """A method with a stage at the step's end, which begins the next step."""

    order: int
    """The power of the step size that the error estimate goes by."""
    nodes: Sequence[float]
    lower_triangle: Sequence[Sequence[float]]
    """The coupling of each stage after the first. The `last` one's is the solution's weights."""
    error_weights: Sequence[float]
    """All zero if it is not an embedded pair. It then takes only fixed steps."""
    dense_terms: Sequence[Sequence[float]]
    """The interpolant is the cubic through both ends and their slopes, plus these weights times
    θ²(1 - θ)², θ³(1 - θ)², θ³(1 - θ)³ and so on."""
    stiff_step: float
    """A step this long, in units of the fastest decay, is limited by stability."""
    coarse_error_weights: Sequence[float] | None = None
    """A second estimate, of lower order, whose ratio to the first raises that one's order."""
    dense_stages: int = 0
    """How many stages follow the `last`, for the interpolant alone."""
    end_slope: Sequence[float] | None = None
    """Weights that the interpolant takes for the slope at the end, in place of the `last` stage."""

    @property
    def stages(self) -> int:
        return len(self.nodes)

    @property
    def last(self) -> int:
        return self.stages - 1 - self.dense_stages

    @functools.cached_property
    def for_stepping(self) -> "Tableau":
        """For a pass that never interpolates."""
        if not self.dense_stages:
            return self
        count, coarse = self.last + 1, self.coarse_error_weights
        pair = self.nodes[:count], self.lower_triangle[: self.last], self.error_weights[:count]
        return Tableau(self.order, *pair, [], self.stiff_step, coarse and coarse[:count])

    @property
    def estimates(self) -> list[Sequence[float]]:
        return [x for x in (self.error_weights, self.coarse_error_weights) if x is not None]

    @property
    def coupling(self) -> np.ndarray:
        rows = [[], *self.lower_triangle]
        return np.array([[*row, *[0.0] * (self.stages - len(row))] for row in rows])

    @property
    def weights(self) -> np.ndarray:
        return self.coupling[self.last]

    @property
    def interpolant(self) -> np.ndarray:
        """The weights of the terms θ, θ(1 - θ), θ²(1 - θ), θ²(1 - θ)² and so on."""
        weights, (first, last) = self.weights, np.eye(self.stages)[[0, self.last]]
        last = last if self.end_slope is None else np.array(self.end_slope)
        return np.array([weights, first - weights, 2 * weights - first - last, *self.dense_terms])


def _for_fixed_steps(lower_triangle: list[list[float]], end_slope: list[float]) -> Tableau:
    """One of as many stages as its order, which are all that its interpolant reads."""
    nodes, order = [0, *map(math.fsum, lower_triangle)], len(lower_triangle)
    blank = [0] * len(nodes)
    return Tableau(order, nodes, lower_triangle, blank, [], np.inf, end_slope=[*end_slope, 0])


# The classical methods, as in Hairer, Nørsett and Wanner (below), sections II.1 and II.6.
EULER = _for_fixed_steps([[1]], end_slope=[1])
MIDPOINT = _for_fixed_steps([[1 / 2], [0, 1]], end_slope=[-1, 2])
RK4 = _for_fixed_steps(
    [[1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]], end_slope=[0, 0, 0, 1]
)

# J. R. Dormand and P. J. Prince, J. Comput. Appl. Math. 6 (1980), with the fourth-order
# interpolant of L. F. Shampine, Math. Comp. 46 (1986).
DOPRI5 = Tableau(
    order=5,
    nodes=[0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1],
    lower_triangle=[
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ],
    error_weights=[71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40],
    dense_terms=[
        [-12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
         701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423]
    ],
    # The stability region ends at 3.3 on the negative axis.
    stiff_step=2.5,
)  # fmt: skip

# E. Hairer, S. P. Nørsett and G. Wanner, Solving Ordinary Differential Equations I, 2nd edition,
# section II.10, after Dormand and Prince. Its interpolant is of the seventh order.
DOP853 = Tableau(
    order=8,
    nodes=(
        [0, 0.05260015195876773, 0.0789002279381516, 0.1183503419072274, 0.2816496580927726,
         0.3333333333333333, 0.25, 0.3076923076923077, 0.6512820512820513, 0.6, 0.8571428571428571,
         1.0, 1.0, 0.1, 0.2, 0.7777777777777778]
    ),
    lower_triangle=[
        [0.05260015195876773],
        [0.0197250569845379, 0.0591751709536137],
        [0.02958758547680685, 0, 0.08876275643042054],
        [0.2413651341592667, 0, -0.8845494793282861, 0.924834003261792],
        [0.037037037037037035, 0, 0, 0.17082860872947386, 0.12546768756682242],
        [0.037109375, 0, 0, 0.17025221101954405, 0.06021653898045596, -0.017578125],
        [0.03709200011850479, 0, 0, 0.17038392571223998, 0.10726203044637328,
         -0.015319437748624402, 0.008273789163814023],
        [0.6241109587160757, 0, 0, -3.3608926294469414, -0.868219346841726, 27.59209969944671,
         20.154067550477894, -43.48988418106996],
        [0.47766253643826434, 0, 0, -2.4881146199716677, -0.590290826836843, 21.230051448181193,
         15.279233632882423, -33.28821096898486, -0.020331201708508627],
        [-0.9371424300859873, 0, 0, 5.186372428844064, 1.0914373489967295, -8.149787010746927,
         -18.52006565999696, 22.739487099350505, 2.4936055526796523, -3.0467644718982196],
        [2.273310147516538, 0, 0, -10.53449546673725, -2.0008720582248625, -17.9589318631188,
         27.94888452941996, -2.8589982771350235, -8.87285693353063, 12.360567175794303,
         0.6433927460157636],
        [0.054293734116568765, 0, 0, 0, 0, 4.450312892752409, 1.8915178993145003,
         -5.801203960010585, 0.3111643669578199, -0.1521609496625161, 0.20136540080403034,
         0.04471061572777259],
        [0.056167502283047954, 0, 0, 0, 0, 0, 0.25350021021662483, -0.2462390374708025,
         -0.12419142326381637, 0.15329179827876568, 0.00820105229563469, 0.007567897660545699,
         -0.008298],
        [0.03183464816350214, 0, 0, 0, 0, 0.028300909672366776, 0.053541988307438566,
         -0.05492374857139099, 0, 0, -0.00010834732869724932, 0.0003825710908356584,
         -0.00034046500868740456, 0.1413124436746325],
        [-0.42889630158379194, 0, 0, 0, 0, -4.697621415361164, 7.683421196062599,
         4.06898981839711, 0.3567271874552811, 0, 0, 0, -0.0013990241651590145, 2.9475147891527724,
         -9.15095847217987],
    ],
    error_weights=(
        [0.01312004499419488, 0, 0, 0, 0, -1.2251564463762044, -0.4957589496572502,
         1.6643771824549864, -0.35032884874997366, 0.3341791187130175, 0.08192320648511571,
         -0.022355307863886294, 0, 0, 0, 0]
    ),
    coarse_error_weights=(
        [-0.18980075407240762, 0, 0, 0, 0, 4.450312892752409, 1.8915178993145003,
         -5.801203960010585, -0.4226823213237919, -0.1521609496625161, 0.20136540080403034,
         0.02265179219836082, 0, 0, 0, 0]
    ),
    dense_terms=[
        [-8.428938276109013, 0, 0, 0, 0, 0.5667149535193777, -3.0689499459498917,
         2.38466765651207, 2.117034582445028, -0.871391583777973, 2.2404374302607883,
         0.6315787787694688, -0.08899033645133331, 18.148505520854727, -9.194632392478356,
         -4.436036387594894],
        [10.427508642579134, 0, 0, 0, 0, 242.28349177525817, 165.20045171727028,
         -374.5467547226902, -22.113666853125306, 7.733432668472264, -30.674084731089398,
         -9.332130526430229, 15.697238121770845, -31.139403219565178, -9.35292435884448,
         35.81684148639408],
        [19.985053242002433, 0, 0, 0, 0, -387.0373087493518, -189.17813819516758,
         527.8081592054236, -11.57390253995963, 6.8812326946963, -1.0006050966910838,
         0.7777137798053443, -2.778205752353508, -60.19669523126412, 84.32040550667716,
         11.99229113618279],
        [-25.69393346270375, 0, 0, 0, 0, -154.18974869023643, -231.5293791760455,
         357.6391179106141, 93.40532418362432, -37.45832313645163, 104.0996495089623,
         29.8402934266605, -43.53345659001114, 96.32455395918828, -39.17726167561544,
         -149.72683625798564],
    ],
    dense_stages=3,
    # The stability region ends at 6.4 on the negative axis.
    stiff_step=5,
)  # fmt: skip
