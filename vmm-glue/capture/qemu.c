/* The driver of QEMU, through QMP. */
#include "vmm-glue/capture/driver.h"
#include "vmm-glue/capture/qemu_disks.h"
#include "vmm-glue/capture/qemu_state.h"

#define RESCUE_ID "layerfs-rescue"

struct qemu {
	struct qmp qmp;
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
	CLEANUP(qemu_machine_free) struct qemu_machine machine = { 0 };
	int ret = qemu_machine_inspect(qmp_of(vmm), &machine, err);
	uint64_t page = 0;

	for (size_t i = 0; ret == 0 && i < machine.memory.count; i++) {
		const struct ram_block *block = &machine.memory.items[i];

		if (array_push(ram, (struct region){ block->address, page,
						     pages_in(block->length) }) < 0)
			return error_no_memory(err);
		page += pages_in(block->length);
	}
	return ret;
}

static int list_disks(struct layerfs_vmm *vmm, disk_list *disks, struct layerfs_error *err)
{
	return qemu_list_disks(qmp_of(vmm), disks, err);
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

	return qemu_state_prepare(&qemu->state, &qemu->qmp, err);
}

static int save_devices(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	struct qemu *qemu = vmm->own;

	return qemu_check_blockers(&qemu->qmp, err) ?: qemu_state_save(&qemu->state, err);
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
