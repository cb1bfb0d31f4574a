"""Whether counts that ought to be exact are, by the backend's own reports."""

import structlog

from milepost.identify.calibration import Calibration

log = structlog.get_logger()

_AGREEMENTS = 16


class Accuracy:
    """One disagreement makes counts approximate. A run of agreements undoes it, and each relapse needs a longer run."""

    def __init__(self, model: str) -> None:
        self.calibration = Calibration()
        self._model = model
        self._needed = self._owed = 0

    @property
    def exact(self) -> bool:
        return not self._owed

    def observe(self, counted: int, reported: int) -> None:
        self.calibration.observe(counted, reported)
        if counted == reported:
            if self._owed == 1:
                log.info("token counts agree with the backend again", model=self._model)
            self._owed = max(self._owed - 1, 0)
            return
        if self.exact:
            self._needed = max(_AGREEMENTS, 2 * self._needed)
            log.warning(
                "token counts disagree with the backend and are now approximate",
                model=self._model,
                counted=counted,
                reported=reported,
                hint="check that --tokenizer has the backend's own tokenizer and chat template",
            )
        self._owed = self._needed
