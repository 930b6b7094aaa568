"""gym-pusht's environment, with quicker ways to the same positions, coverage and pixels, bit for bit."""

from typing import Any

import cv2
import numpy as np
import shapely
from gym_pusht.envs import PushTEnv


class QuickPushT(PushTEnv):
    """Upstream spends most of a step on arrays of two numbers, and on polygons that have not moved."""

    _covered_pose: tuple[Any, float] | None = None
    _coverage = 0.0
    _goal: Any = None

    def move_towards(self, action: np.ndarray) -> None:
        """Run one control period of the PD controller and the physics."""
        self._last_action = action
        target_x, target_y = action.tolist()
        agent, k_p, k_v, dt = self.agent, self.k_p, self.k_v, self.dt
        for _ in range(int(1 / (dt * self.control_hz))):
            (x, y), (vx, vy) = agent.position, agent.velocity
            agent.velocity = vx + (k_p * (target_x - x) - k_v * vx) * dt, vy + (k_p * (target_y - y) - k_v * vy) * dt
            self.space.step(dt)

    def coverage(self) -> float:
        """Return the share of the goal that the block covers."""
        if self._goal is None:
            self._goal = self._outline(self.get_goal_pose_body(self.goal_pose))
        if (pose := (self.block.position, self.block.angle)) != self._covered_pose:
            self._covered_pose = pose
            self._coverage = self._goal.intersection(self._outline(self.block)).area / self._goal.area
        return self._coverage

    def image(self) -> np.ndarray:
        """Return the observation's image. It is resized in the surface's own layout, which saves two large copies."""
        screen = self._draw()
        packed = np.asarray(screen.get_view("2")).T
        pixels = packed.view(np.uint8).reshape(*packed.shape, 4)
        resized = cv2.resize(pixels, (self.observation_width, self.observation_height))
        return resized.take([shift // 8 for shift in screen.get_shifts()[:3]], axis=-1)

    def _outline(self, body: Any) -> Any:
        parts = [[body.local_to_world(vertex) for vertex in shape.get_vertices()] for shape in self._block_shapes]
        return shapely.multipolygons(shapely.polygons(parts))
