/* The driver of QEMU, through QMP. */
#include "vmm-glue/capture/driver.h"
#include "vmm-glue/capture/qemu_state.h"

#define RESCUE_ID "layerfs-rescue"

struct qemu {
	struct qmp qmp;
	struct qemu_machine machine;
	struct qemu_state state;
};

static struct qmp *qmp_of(const struct layerfs_vmm *vmm)
{
	return &((struct qemu *)vmm->own)->qmp;
}

static int connect_qmp(struct layerfs_vmm *vmm, const char *path, struct layerfs_error *err)
{
	qmp_of(vmm)->monitor = &vmm->monitor;
	return qmp_connect(qmp_of(vmm), path, err);
}

static int list_ram(struct layerfs_vmm *vmm, region_list *ram, struct layerfs_error *err)
{
	struct qemu_machine machine;
	int ret = qemu_machine_inspect(qmp_of(vmm), &machine, err);
	const struct region all = { machine.memory.address, 0, pages_in(machine.memory.length) };

	return ret == 0 && array_push(ram, all) < 0 ? error_no_memory(err) : ret;
}

static int list_disks(struct layerfs_vmm *vmm, disk_list *disks, struct layerfs_error *err)
{
	json_auto_t *drives = NULL;
	int ret = qmp_call(qmp_of(vmm), "query-block", NULL, &drives, err);

	for (size_t i = 0; i < json_array_size(drives); i++) {
		const json_t *drive = json_array_get(drives, i);
		const json_t *medium = json_object_get(drive, "inserted");
		const char *id = qmp_text(drive, "device");

		if (medium && disk_list_add(disks, *id ? id : qmp_text(medium, "node-name"),
					    qmp_text(medium, "file"),
					    json_is_false(json_object_get(medium, "ro"))) < 0)
			return error_no_memory(err);
	}
	return ret;
}

static int is_running(struct layerfs_vmm *vmm, bool *running, struct layerfs_error *err)
{
	static const char *const at_rest[] = { "paused", "postmigrate", "prelaunch", "io-error" };
	json_auto_t *result = NULL;
	int ret = qmp_call(qmp_of(vmm), "query-status", NULL, &result, err);
	const char *status = qmp_text(result, "status");

	*running = strcmp(status, "running") == 0;
	if (ret < 0 || *running)
		return ret;
	for (size_t i = 0; i < ARRAY_SIZE(at_rest); i++)
		if (strcmp(status, at_rest[i]) == 0)
			return 0;
	return error_set(err, -EBUSY,
			 "%s: the guest's status is '%s'; capture it when it is running or paused",
			 vmm->monitor.path, status);
}

static int pause_guest(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	return qmp_call(qmp_of(vmm), "stop", NULL, NULL, err);
}

static int resume_guest(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	return qmp_call(qmp_of(vmm), "cont", NULL, NULL, err);
}

static unsigned resumes(const struct layerfs_vmm *vmm)
{
	return qmp_of(vmm)->resumes;
}

static int begin_save(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	struct qemu *qemu = vmm->own;

	qemu->state = (struct qemu_state){ 0 };
	return qemu_machine_check(&qemu->qmp, &qemu->machine, err)
		       ?: qemu_state_prepare(&qemu->state, &qemu->qmp, err);
}

static int save_devices(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	struct qemu *qemu = vmm->own;

	return qemu_check_blockers(&qemu->qmp, err)
		       ?: qemu_state_save(&qemu->state, &qemu->machine.firmware, err);
}

static int read_state(struct layerfs_vmm *vmm, char **state, size_t *len, struct layerfs_error *err)
{
	return qemu_state_encode(&((struct qemu *)vmm->own)->state, state, len, err);
}

static void end_save(struct layerfs_vmm *vmm)
{
	qemu_state_release(&((struct qemu *)vmm->own)->state);
}

const struct vmm_driver qemu_driver = {
	.name = "QEMU",
	.own_size = sizeof(struct qemu),
	.connect = connect_qmp,
	.list_ram = list_ram,
	.list_disks = list_disks,
	.is_running = is_running,
	.pause = pause_guest,
	.resume = resume_guest,
	.resumes = resumes,
	.rescue_request = "{\"execute\":\"cont\",\"id\":\"" RESCUE_ID "\"}",
	.rescue_reply = RESCUE_ID,
	.begin_save = begin_save,
	.save_devices = save_devices,
	.read_state = read_state,
	.end_save = end_save,
};
