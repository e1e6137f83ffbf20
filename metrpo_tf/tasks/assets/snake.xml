<!-- A planar swimmer of five unit capsules. The head points along +x. -->
<mujoco model="snake">
  <compiler angle="degree"/>
  <option timestep="0.01" integrator="RK4" density="4000" viscosity="0.1">
    <flag contact="disable"/>
  </option>
  <default>
    <joint axis="0 0 1"/>
    <motor gear="50" ctrlrange="-1 1"/>
    <default class="link">
      <geom type="capsule" fromto="0 0 0 -1 0 0" size="0.1" density="1000" rgba="0.3 0.6 0.3 1"/>
    </default>
    <default class="bend">
      <joint range="-100 100"/>
    </default>
  </default>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1="0.2 0.3 0.4" rgb2="0.3 0.4 0.5"/>
    <material name="tiles" texture="tiles" texrepeat="40 40"/>
  </asset>
  <worldbody>
    <light directional="true" pos="0 0 5" dir="0 0 -1"/>
    <geom name="floor" type="plane" pos="0 0 -0.1" size="40 40 0.1" material="tiles"/>
    <body name="head">
      <camera name="track" mode="trackcom" pos="-2 -5 5" xyaxes="1 0 0 0 1 1"/>
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <joint name="heading"/>
      <geom class="link"/>
      <body pos="-1 0 0">
        <joint name="bend1" class="bend"/>
        <geom class="link"/>
        <body pos="-1 0 0">
          <joint name="bend2" class="bend"/>
          <geom class="link"/>
          <body pos="-1 0 0">
            <joint name="bend3" class="bend"/>
            <geom class="link"/>
            <body pos="-1 0 0">
              <joint name="bend4" class="bend"/>
              <geom class="link"/>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="bend1"/>
    <motor joint="bend2"/>
    <motor joint="bend3"/>
    <motor joint="bend4"/>
  </actuator>
</mujoco>
