<!-- An SO-101 of plain shapes, with the hinges of robolearn/robot/drivers/kinematics.py. -->
<mujoco model="so101">
  <default>
    <joint damping="0.6" armature="0.028" frictionloss="0.05"/>
    <!-- The links touch the table and the cube, but not each other. -->
    <geom type="capsule" size="0.016" mass="0.1" rgba="0.85 0.85 0.8 1" conaffinity="0"/>
    <position kp="20" forcerange="-2.9 2.9"/>
  </default>
  <worldbody>
    <geom type="box" pos="0.02 0 0.03" size="0.045 0.04 0.03" contype="0"/>
    <body pos="0.0388 0 0.0624">
      <joint name="shoulder_pan" axis="0 0 -1" range="-110 110"/>
      <geom fromto="0 0 0 0.0304 0 0.0542"/>
      <body pos="0.0304 0 0.0542">
        <joint name="shoulder_lift" axis="0 1 0" range="-100 100"/>
        <geom fromto="0 0 0 0.028 0 0.1126"/>
        <body pos="0.028 0 0.1126">
          <joint name="elbow_flex" axis="0 1 0" range="-97 97"/>
          <geom fromto="0 0 0 0.1349 0 0.0052"/>
          <body pos="0.1349 0 0.0052">
            <joint name="wrist_flex" axis="0 1 0" range="-95 95"/>
            <geom fromto="0 0 0 0.0611 0 0" mass="0.08"/>
            <body pos="0.0611 0 0">
              <joint name="wrist_roll" axis="-1 0 0" range="-160 160"/>
              <geom type="box" pos="0.018 0 0" size="0.018 0.016 0.022" mass="0.07"/>
              <geom type="box" pos="0.067 0 -0.0129" size="0.0312 0.008 0.005" mass="0.015"/>
              <site name="tip" pos="0.0982 0 -0.0079" size="0.001"/>
              <body pos="0.0234 0 0.0211">
                <joint name="gripper" axis="0 -1 0" range="-10 100"/>
                <geom type="box" pos="0.045 0 -0.009" size="0.031 0.008 0.004" mass="0.012"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="shoulder_pan" joint="shoulder_pan"/>
    <position name="shoulder_lift" joint="shoulder_lift"/>
    <position name="elbow_flex" joint="elbow_flex"/>
    <position name="wrist_flex" joint="wrist_flex"/>
    <position name="wrist_roll" joint="wrist_roll"/>
    <position name="gripper" joint="gripper"/>
  </actuator>
</mujoco>
