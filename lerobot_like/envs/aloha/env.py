"""gym-aloha's physics, rewards and seeding, without the three images that it renders at every step."""

from collections.abc import Iterator

import numpy as np

from lerobot_like.envs.aloha import upstream
from lerobot_like.envs.aloha.camera import RenderQuality, top_camera
from lerobot_like.envs.aloha.config import TOP_CAMERA, TRANSFER_CUBE, AlohaConfig
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.features import ACTION, ENV_STATE, STATE, Arrays


class AlohaEnv(Simulator):
    config: AlohaConfig
    can_hold_goal = True
    ending_is_terminal = False

    def __init__(self, config: AlohaConfig) -> None:
        super().__init__(config)
        self.physics = upstream.new_physics(config.task)
        self._task = upstream.new_task(config.task)
        self._substeps = round(upstream.constants.DT / self.physics.timestep())
        self._rewards: dict[bytes, int] = {}  # By the pairs of geoms in contact, in this episode.
        self.observing_is_free = not config.has_camera
        self.column_names = {STATE: upstream.constants.JOINTS, ACTION: upstream.constants.ACTIONS}
        if config.task == TRANSFER_CUBE:
            self.instruction = "Lift the cube with the right gripper and pass it to the left one."
        else:
            self.instruction = "Lift the peg and the socket, and push the peg in."

    def start(self, seed: int) -> None:
        upstream.start_episode(self._task, self.physics, seed, self.config.object_range)
        self._rewards.clear()

    def advance(self, action: np.ndarray) -> Outcome:
        self._task.before_step(np.asarray(action), self.physics)
        try:
            self.physics.step(self._substeps)
        except upstream.PhysicsError as error:
            raise UnstableSimulation(str(error)) from error
        reward = self._reward()
        success = reward == self._task.max_reward
        return Outcome(float(reward), success, terminated=success)

    def observe(self) -> Arrays:
        config = self.config
        observation = {STATE: self._task.get_qpos(self.physics).astype(np.float32)}
        if config.has_camera:
            size = config.observation_height, config.observation_width
            observation[TOP_CAMERA] = self._render_top(config.render_quality, *size)
        else:
            observation[ENV_STATE] = self._task.get_env_state(self.physics).astype(np.float32)
        return observation

    def render(self) -> np.ndarray:
        return self._render_top("stock", 480, 640)

    def video_frame(self) -> np.ndarray:
        return self._render_top("plain", 360, 480)

    def places(self) -> dict[str, tuple[float, float]]:
        bodies = {"cube": "box"} if self.config.task == TRANSFER_CUBE else {"peg": "peg", "socket": "socket"}
        return {name: tuple(self.physics.named.data.xpos[body][:2]) for name, body in bodies.items()}

    def idle_action(self) -> np.ndarray:
        return self._task.get_qpos(self.physics).astype(np.float32)

    def expert(self) -> Iterator[np.ndarray]:
        from lerobot_like.envs.aloha import experts  # With SciPy, which an evaluation and its workers do not need.

        if self.config.task == TRANSFER_CUBE:
            return experts.transfer_cube(self.physics)
        return experts.insertion(self.physics, self.config.insertion_margin)

    def _reward(self) -> int:
        """gym-aloha's reward depends on the contacts alone, which seldom change, and is slow to look up their names."""
        contacts = self.physics.data.ptr.contact
        pairs = contacts.geom1.tobytes() + contacts.geom2.tobytes()
        if pairs not in self._rewards:
            self._rewards[pairs] = self._task.get_reward(self.physics)
        return self._rewards[pairs]

    def _render_top(self, quality: RenderQuality, height: int, width: int) -> np.ndarray:
        return top_camera(self.config.task, quality, height, width).render(self.physics.data.qpos)
