import numpy as np

import hlocc

TANH = "HloModule m\nENTRY main {\n  z = c64[4] parameter(0)\n  ROOT r = c64[4] tanh(z)\n}"


def test_tanh_of_an_infinite_angle_is_nan_unless_the_real_part_is_infinite_too():
    z = np.array([complex(100, np.inf), complex(-100, np.nan), complex(np.inf, np.inf), 100], np.complex64)
    np.testing.assert_array_equal(hlocc.compile(TANH)(z).view(np.float32), [np.nan] * 4 + [1, 0, 1, 0])
