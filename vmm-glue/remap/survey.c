#include "vmm-glue/remap/survey.h"

#include "support/error.h"
#include "support/proc.h"
#include "support/text.h"
#include "support/vmas.h"
#include "vmm-glue/compose/anchor.h"
#include "vmm-glue/process/device_io.h"

/* By their names in smaps. */
static const struct {
	const char *name;
	unsigned advice;
	int flags;
} kinds[ADVICE_KINDS] = {
	{ "nr", 0, MAP_NORESERVE },	    [KIND_RANDOM] = { "rr", 1U << MADV_RANDOM, 0 },
	{ "sr", 1U << MADV_SEQUENTIAL, 0 }, { "dc", 1U << MADV_DONTFORK, 0 },
	{ "dd", 1U << MADV_DONTDUMP, 0 },   { "mg", 1U << MADV_MERGEABLE, 0 },
	{ "hg", 1U << MADV_HUGEPAGE, 0 },   { "nh", 1U << MADV_NOHUGEPAGE, 0 },
};

struct surveyor {
	struct survey *survey;
	uint64_t origin, start, end;
	const struct snapshot_file *flat;
};

static bool is_fixed(const struct vma *vma)
{
	static const char *const names[] = { "lo", "sl", "um", "uw", "ui", "wf", "ht", "io", "pf" };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (strstr(vma->flags, names[i]))
			return true;
	return vma->shared;
}

static int note_inside(const struct surveyor *surveyor, const struct vma *vma)
{
	struct survey *survey = surveyor->survey;
	const struct snapshot_file *flat = surveyor->flat;
	const uint64_t start = MAX(vma->start, surveyor->start);
	const uint64_t page = (start - surveyor->origin) / PAGE_BYTES;
	const uint64_t count = (MIN(vma->end, surveyor->end) - start) / PAGE_BYTES;
	int ret = array_push(&survey->mappings, (struct page_range){ page, count });

	if (ret == 0 && is_fixed(vma))
		ret = page_set_add(&survey->fixed, page, count);
	if (ret == 0 && flat && vma->device == flat->device && vma->inode == flat->inode)
		ret = page_set_add(&survey->flat, page, count);
	for (size_t i = 0; ret == 0 && i < ADVICE_KINDS; i++)
		if (strstr(vma->flags, kinds[i].name))
			ret = page_set_add(&survey->advised[i], page, count);
	return ret;
}

static int note_outside(const struct surveyor *surveyor, const struct vma *vma)
{
	struct survey *survey = surveyor->survey;
	const uint64_t value = vma->offset & ANCHOR_VALUE_MASK;

	survey->mappings_outside++;
	survey->runs_kvm |= string_starts(vma->path, "anon_inode:kvm-vcpu");
	survey->has_aio |= strcmp(vma->path, "/[aio]") == 0;
	if (vma->inode && vma->prot == PROT_NONE && vma->offset >> ANCHOR_SHIFT == ANCHOR_START &&
	    value >= surveyor->start && value < surveyor->end)
		return array_push(&survey->anchors, vma->start);
	return 0;
}

static int note_vma(void *context, const struct vma *vma, struct layerfs_error *err)
{
	const struct surveyor *surveyor = context;
	uint64_t *vacant = &surveyor->survey->free_for_anchor;
	const bool inside = vma->start < surveyor->end && vma->end > surveyor->start;

	if (vma->start < *vacant + ANCHOR_BYTES && vma->end > *vacant)
		*vacant = vma->end;
	if ((inside ? note_inside(surveyor, vma) : note_outside(surveyor, vma)) < 0)
		return error_no_memory(err);
	return 0;
}

/* VFIO counts a guest's RAM as locked, and others as pinned. For root, io_uring may not count it.
 */
static bool pins_pages(pid_t pid, uint64_t bytes)
{
	CLEANUP(freep) char *status = NULL;

	return device_io_has_buffers(pid) || proc_read(pid, "status", &status, NULL) < 0 ||
	       strtoull(string_after(status, "\nVmPin:"), NULL, 10) > 0 ||
	       strtoull(string_after(status, "\nVmLck:"), NULL, 10) * KIB >= bytes / 2;
}

/* Anywhere in the process. Each line has an address, and then its policy. */
static bool has_numa_policy(pid_t pid)
{
	CLEANUP(freep) char *text = NULL;

	if (proc_read(pid, "numa_maps", &text, NULL) < 0)
		return false;
	for (const char *line = text; *line; line = string_after(line, "\n"))
		if (!string_starts(string_after(line, " "), "default"))
			return true;
	return false;
}

int survey_take(pid_t pid, uint64_t origin, struct page_range range,
		const struct snapshot_file *flat, struct survey *survey, struct layerfs_error *err)
{
	struct surveyor surveyor = { survey, origin, origin + range.page * PAGE_BYTES,
				     origin + range_end(&range) * PAGE_BYTES, flat };

	survey->free_for_anchor = ANCHOR_AREA;
	survey->has_numa_policy = has_numa_policy(pid);
	survey->pins_pages = pins_pages(pid, range.count * PAGE_BYTES);
	return process_each_usage(pid, 0, UINT64_MAX, note_vma, &surveyor, err);
}

void survey_free(struct survey *survey)
{
	free(survey->mappings.items);
	free(survey->flat.items);
	free(survey->fixed.items);
	for (size_t i = 0; i < ADVICE_KINDS; i++)
		free(survey->advised[i].items);
	free(survey->anchors.items);
}

void survey_apply(const struct survey *survey, uint64_t page, struct composition *composition)
{
	composition->under_kvm = survey->runs_kvm;
	for (size_t i = 0; i < ADVICE_KINDS; i++) {
		if (page_set_covers(&survey->advised[i], (struct page_range){ page, 1 })) {
			composition->advice |= kinds[i].advice;
			composition->flags |= kinds[i].flags;
		}
	}
}
