"""gym-aloha's physics, rewards and seeding, without the three pictures that it renders at every step."""

from collections.abc import Iterator

import numpy as np

from lerobot_like.envs.aloha import experts, stock
from lerobot_like.envs.aloha.camera import Look, top_camera
from lerobot_like.envs.aloha.config import TOP_CAMERA, TRANSFER_CUBE, AlohaConfig
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.features import ACTION, ENV_STATE, STATE, Arrays


class AlohaEnv(Simulator):
    config: AlohaConfig
    can_hold_goal = True
    ending_is_terminal = False

    def __init__(self, config: AlohaConfig) -> None:
        super().__init__(config)
        self.physics = stock.new_physics(config.task)
        self._rules = stock.new_rules(config.task)
        self._substeps = round(stock.constants.DT / self.physics.timestep())
        self.column_names = {STATE: stock.constants.JOINTS, ACTION: stock.constants.ACTIONS}
        if config.task == TRANSFER_CUBE:
            self.instruction = "Lift the cube with the right gripper and pass it to the left one."
        else:
            self.instruction = "Lift the peg and the socket, and push the peg in."

    def start(self, seed: int) -> None:
        stock.start_episode(self.config.task, self._rules, self.physics, seed)

    def advance(self, action: np.ndarray) -> Outcome:
        self._rules.before_step(np.asarray(action), self.physics)
        try:
            self.physics.step(self._substeps)
        except stock.PhysicsError as error:
            raise UnstableSimulation(str(error)) from error
        reward = self._rules.get_reward(self.physics)
        success = reward == self._rules.max_reward
        return Outcome(float(reward), success, terminated=success)

    def observe(self) -> Arrays:
        config = self.config
        observation = {STATE: self._rules.get_qpos(self.physics).astype(np.float32)}
        if config.has_camera:
            size = config.observation_height, config.observation_width
            observation[TOP_CAMERA] = self._picture(config.render_quality, *size)
        else:
            observation[ENV_STATE] = self._rules.get_env_state(self.physics).astype(np.float32)
        return observation

    def render(self) -> np.ndarray:
        return self._picture("stock", 480, 640)

    def video_frame(self) -> np.ndarray:
        return self._picture("plain", 360, 480)

    def places(self) -> dict[str, tuple[float, float]]:
        bodies = {"cube": "box"} if self.config.task == TRANSFER_CUBE else {"peg": "peg", "socket": "socket"}
        return {name: tuple(self.physics.named.data.xpos[body][:2]) for name, body in bodies.items()}

    def expert(self) -> Iterator[np.ndarray]:
        script = experts.transfer_cube if self.config.task == TRANSFER_CUBE else experts.insertion
        return script(self.physics)

    def _picture(self, look: Look, height: int, width: int) -> np.ndarray:
        return top_camera(self.config.task, look, height, width).render(self.physics.data.qpos)
