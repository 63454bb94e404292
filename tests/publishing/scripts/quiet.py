"""Switches off the trackers' requests to other hosts for which they have no variable."""


def switch_off_other_requests(trackers):
    if "comet_ml" in trackers:
        import comet_ml.experiment

        comet_ml.experiment.get_env_cloud_details = lambda *_, **__: None
    if "clearml" in trackers:
        from clearml import Task
        from clearml.utilities.check_updates import CheckPackageUpdates

        CheckPackageUpdates._package_version_checked = True
        # Or it parses every Python file in this repository, with the environments under build/.
        Task.force_store_standalone_script()
