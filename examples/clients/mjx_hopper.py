"""A simulation with MuJoCo MJX: one-legged hoppers fall to the floor, each under controls of its own."""

import jax
import mujoco
import numpy as np
from mujoco import mjx

HOPPER = """
<mujoco>
  <option timestep="0.004"/>
  <default>
    <joint axis="0 1 0" damping="1" armature="0.1"/>
    <geom type="capsule" size="0.05" conaffinity="0"/>
    <motor gear="20"/>
  </default>
  <worldbody>
    <geom type="plane" size="5 5 0.1" conaffinity="1"/>
    <body pos="0 0 1.2">
      <freejoint/> <geom fromto="0 0 0.2 0 0 -0.2"/>
      <body pos="0 0 -0.2">
        <joint name="hip" range="-90 30"/> <geom fromto="0 0 0 0 0 -0.45"/>
        <body pos="0 0 -0.45">
          <joint name="knee" range="0 120"/> <geom fromto="0 0 0 0 0 -0.45"/>
          <body pos="0 0 -0.45">
            <joint name="ankle" range="-45 45"/> <geom fromto="-0.1 0 0 0.25 0 0"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator> <motor joint="hip"/> <motor joint="knee"/> <motor joint="ankle"/> </actuator>
</mujoco>
"""


def prepare(hoppers=16, steps=100):
    model = mjx.put_model(mujoco.MjModel.from_xml_string(HOPPER))
    at_rest = mjx.make_data(model)
    controls = np.random.default_rng(0).uniform(-1, 1, (hoppers, steps, model.nu)).astype(np.float32)

    @jax.jit
    @jax.vmap
    def roll_out(controls):
        def step(data, control):
            return mjx.step(model, data.replace(ctrl=control)), None

        return jax.lax.scan(step, at_rest, controls)[0].qpos

    return lambda: {"positions": roll_out(controls)}


if __name__ == "__main__":
    print(prepare()())
