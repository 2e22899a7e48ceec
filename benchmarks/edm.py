"""EDM's preconditioning and noise levels (Karras et al., 2022, Table 1), as a baseline recipe."""

from freqdiff.diffusion.recipes import TIME_PER_LOG_SIGMA, Recipe, log_normal_timesteps


class Edm(Recipe):
    def error(self, predict, clean, noise, level):
        skip, scale, answer = self._parts(predict, clean + level.sigma * noise, level)
        return answer - (clean - skip) / scale

    def estimate(self, predict, x, level):
        skip, scale, answer = self._parts(predict, x, level)
        return skip + scale * answer

    def timesteps(self, schedule, among):
        return log_normal_timesteps(schedule, -1.2, 1.2).clamp(among[0], among[-1])

    @staticmethod
    def _parts(predict, x, level):
        """It gets the data's own mean image and deviation in place of 0 and 0.5, and our time scale."""
        data, centred = level.data.power.mean(), x - level.data.mean
        total = data + level.sigma**2
        answer = predict(centred / total.sqrt(), TIME_PER_LOG_SIGMA * level.sigma.log().flatten())
        return level.data.mean + data / total * centred, level.sigma * (data / total).sqrt(), answer
