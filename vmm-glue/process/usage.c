/* What mapped ranges hold of RAM. */
#include <string.h>
#include <sys/stat.h>

#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "vmm-glue/compose/snapshot_file.h"
#include "vmm-glue/process/ranges.h"

void usage_add(struct layerfs_usage *sum, const struct layerfs_usage *part)
{
	sum->shared_bytes += part->shared_bytes;
	sum->private_bytes += part->private_bytes;
	sum->swapped_bytes += part->swapped_bytes;
	sum->proportional_bytes += part->proportional_bytes;
	sum->memories += part->memories;
}

/*
 * The kernel rounds each mapping's share down to a KiB, which over a composed range loses several
 * percent. The pages of one mapping mostly have the same number of users, so look for that.
 */
static uint64_t unrounded_share(const struct layerfs_usage *usage)
{
	uint64_t resident = usage->shared_bytes + usage->private_bytes;
	uint64_t least = usage->proportional_bytes, middle = least + KIB / 2, even;

	if (least >= resident)
		return least;
	even = resident / ((resident + middle / 2) / middle);
	return even >= least && even < least + KIB ? even : middle;
}

static int charge_vma(void *context, const struct vma *vma, struct layerfs_error *err)
{
	struct layerfs_usage usage = vma->usage;
	range_list *ranges = context;

	(void)err;
	if (strcmp(vma->path, "/memfd:" CAPTURE_COPY_NAME) == 0)
		usage.private_bytes += TAKE_VALUE(usage.shared_bytes, 0);
	usage.proportional_bytes = unrounded_share(&usage);
	/* From the back, so that a range that was mapped over another gets its own pages. */
	for (size_t i = ranges->count; i-- > 0;) {
		if (vma->start < ranges->items[i].end && vma->end > ranges->items[i].start) {
			usage_add(&ranges->items[i].usage, &usage);
			break;
		}
	}
	return 0;
}

int ranges_measure(pid_t pid, range_list *ranges, struct layerfs_error *err)
{
	uint64_t end = 0;

	if (ranges->count == 0)
		return 0;
	for (size_t i = 0; i < ranges->count; i++) {
		ranges->items[i].usage = (struct layerfs_usage){ .memories = 1 };
		end = MAX(end, ranges->items[i].end);
	}
	return process_each_usage(pid, ranges->items[0].start, end, charge_vma, ranges, err);
}

static bool any_on_device(const range_list *ranges, dev_t device)
{
	for (size_t i = 0; i < ranges->count; i++)
		if (ranges->items[i].device == device)
			return true;
	return false;
}

static int visit_process(pid_t pid, dev_t device, range_visitor visit, void *context,
			 struct layerfs_error *err)
{
	CLEANUP(range_list_free) range_list ranges = { 0 };
	int ret = ranges_find_on(pid, &device, 1, &ranges, err);

	if (ret == 0 && any_on_device(&ranges, device))
		ret = ranges_measure(pid, &ranges, err);
	/* It has ended meanwhile, or is not ours to see. */
	if (ret == -ENOENT || ret == -ESRCH || ret == -EACCES || ret == -EPERM)
		return 0;
	for (size_t i = 0; ret == 0 && i < ranges.count; i++)
		if (ranges.items[i].device == device)
			ret = visit(context, pid, &ranges.items[i], err);
	return ret;
}

int ranges_each_on_host(dev_t device, range_visitor visit, void *context, struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *proc = open_directory(AT_FDCWD, "/proc");
	pid_t pid;
	int ret;

	if (!proc)
		return error_errno(err, "cannot open /proc");
	while ((ret = next_process(proc, &pid)) > 0) {
		ret = visit_process(pid, device, visit, context, err);
		if (ret != 0)
			return ret;
	}
	return ret < 0 ? error_cause(err, ret, "cannot read /proc") : 0;
}

static int add_to_sum(void *sum, pid_t pid, const struct mapped_range *range,
		      struct layerfs_error *err)
{
	(void)pid;
	(void)err;
	usage_add(sum, &range->usage);
	return 0;
}

int layerfs_host_usage(const char *mount, struct layerfs_usage *usage, struct layerfs_error *err)
{
	CLEANUP(freep) char *store = NULL;
	struct layerfs_usage sum = { 0 };
	int ret = mount_store_path(mount, &store, err);
	struct stat st;

	if (ret < 0)
		return ret;
	if (stat(mount, &st) < 0)
		return error_errno(err, "cannot look at %s", mount);
	ret = ranges_each_on_host(st.st_dev, add_to_sum, &sum, err);
	if (ret == 0)
		*usage = sum;
	return ret;
}
