#include "vmm-glue/remap/remap.h"

#include <sys/file.h>
#include <sys/stat.h>

#include "layers/control.h"
#include "support/error.h"
#include "support/proc.h"
#include "support/vmas.h"
#include "vmm-glue/compose/anchor.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/process/changes.h"
#include "vmm-glue/process/device_io.h"
#include "vmm-glue/remap/guard.h"
#include "vmm-glue/remap/inject.h"
#include "vmm-glue/remap/survey.h"
#include "vmm-glue/remap/view.h"

/* A stop takes on under a millisecond of each: calls, and pages to compare, unmap and look at. */
#define STOP_PIECES 128
#define STOP_COMPARED_PAGES 256
#define STOP_RESIDENT_PAGES 2048
#define STOP_SPAN_PAGES 32768
/* A paused guest does not mind longer ones. */
#define PAUSED_FACTOR 16
#define BETWEEN_STOPS_US 500
#define MOST_OPEN_SOURCES 512

/* What can be done without changing a byte. */
struct choice {
	page_set map;	   /* to be mapped from the target */
	page_set drop;	   /* private, on a mapping that has the same bytes */
	page_set compared; /* of both, those that had to be read */
	size_t mappings;   /* that were there */
};

struct job {
	const struct remap *remap;
	const struct snapshot_file *target;
	struct plan from_plan, plan;
	page_set differing; /* between the two */
	struct survey survey;
	struct snapshot_view view;
	struct choice wanted; /* when the process was last seen running */
	page_set resident;    /* of those to be mapped, at most */
	size_t mappings;      /* of the whole process */

	int *source_fds; /* by source, or -1 */
	size_t open_sources;

	/* Of the next stop. */
	struct page_range window;
	const struct snapshot_file *anchor_on; /* or NULL */
	fd_list fds;
	int *fds_there; /* by source, or 0 */
	size_t replaced;
};

static void choice_free(struct choice *choice)
{
	free(choice->map.items);
	free(choice->drop.items);
	free(choice->compared.items);
}

static void close_sources(struct job *job)
{
	for (size_t i = 0; job->source_fds && i < job->plan.sources.count; i++)
		if (job->source_fds[i] >= 0)
			close(TAKE_FD(job->source_fds[i]));
	job->open_sources = 0;
}

static void job_free(struct job *job)
{
	close_sources(job);
	plan_free(&job->from_plan);
	plan_free(&job->plan);
	free(job->differing.items);
	survey_free(&job->survey);
	view_close(&job->view);
	choice_free(&job->wanted);
	free(job->resident.items);
	free(job->source_fds);
	free(job->fds.items);
	free(job->fds_there);
}

static uint64_t address_of(const struct job *job, uint64_t page)
{
	return job->remap->origin + page * PAGE_BYTES;
}

/* Returns a descriptor that the job owns. */
static int open_source(struct job *job, uint32_t source, struct layerfs_error *err)
{
	const char *path = job->plan.sources.items[source].path;
	int *fd = &job->source_fds[source];

	if (source == SOURCE_FLAT)
		return job->target->fd;
	if (*fd < 0) {
		*fd = mount_open(job->target->mount, path, 0);
		job->open_sources++;
	}
	return *fd < 0 ? error_cause(err, *fd, "cannot open %s/%s", job->target->mount, path) : *fd;
}

/* A base's flat file is its layer's own, which every snapshot on it shares. */
static bool is_base(const struct snapshot_file *file, const struct plan *plan)
{
	CLEANUP(closep) int fd = -1;
	struct stat st;

	if (plan->sources.count == SOURCE_FIRST_LAYER + 1)
		fd = mount_open(file->mount, plan->sources.items[SOURCE_FIRST_LAYER].path, O_PATH);
	return fd >= 0 && fstat(fd, &st) == 0 && st.st_ino == file->inode;
}

/* A park maps everything anew, which also frees the page tables and unmaps the shared pages. */
static int list_movable(const struct job *job, page_set *pages)
{
	const page_set *flat = &job->survey.flat;
	/* A base is mapped from the right file already, but under KVM it may lack its advice. */
	const bool base = is_base(job->target, &job->plan) &&
			  (!job->survey.runs_kvm || job->survey.advised[KIND_RANDOM].count);

	if (job->remap->to)
		return page_set_add(pages, job->remap->range.page, job->remap->range.count);
	for (size_t i = 0; i < flat->count; i++) {
		FOR_EACH_PIECE (piece, &job->plan, &flat->items[i]) {
			const bool stays = piece.source == SOURCE_FLAT ||
					   (base && piece.source != SOURCE_ZERO &&
					    piece.source_page == piece.page);

			if (!stays && page_set_add(pages, piece.page, piece.count) < 0)
				return -ENOMEM;
		}
	}
	return 0;
}

/*
 * Narrows @choice, whose pages are those that may be touched, to what the process allows now. A
 * page that is neither private nor mapped from something else has the bytes of @from. Balloons
 * stay.
 */
static int choose(const struct job *job, struct page_range range, struct choice *choice,
		  bool prefetches, struct layerfs_error *err)
{
	const struct remap *remap = job->remap;
	const struct mapped_pages target = { remap->pid,      address_of(job, range.page),
					     range.page,      range.count,
					     &job->from_plan, remap->from };
	CLEANUP(changes_free) struct changes changes = { 0 };
	CLEANUP(array_freep) page_set equal = { 0 };
	page_set *unknown = &changes.written, *kept = &changes.zeroed;
	int ret = changes_find(&target, &changes, err);

	if (ret < 0)
		return ret;
	choice->mappings = changes.mappings;
	if (page_set_unite(unknown, &job->differing) < 0 ||
	    page_set_unite(kept, &changes.unmapped) < 0 ||
	    page_set_unite(kept, &job->survey.fixed) < 0 ||
	    (!remap->to && page_set_unite(kept, &changes.foreign) < 0) ||
	    page_set_intersect(&choice->compared, unknown) < 0 ||
	    page_set_subtract(&choice->compared, kept) < 0)
		return error_no_memory(err);
	if (prefetches)
		view_prefetch(&job->view, &choice->compared);
	if (view_find_equal(&job->view, remap->pid, remap->origin, &choice->compared, &equal) < 0 ||
	    page_set_subtract(unknown, &equal) < 0 || page_set_unite(kept, unknown) < 0 ||
	    page_set_subtract(&choice->map, kept) < 0 ||
	    page_set_intersect(&choice->drop, &equal) < 0 ||
	    page_set_intersect(&choice->compared, &equal) < 0)
		return error_no_memory(err);
	return 0;
}

static size_t mappings_afterwards(const struct job *job)
{
	size_t count = plan_count_mappings(&job->plan, &job->wanted.map);

	for (size_t i = 0; i < job->survey.mappings.count; i++)
		count += !page_set_covers(&job->wanted.map, job->survey.mappings.items[i]);
	return count;
}

/* Written pages split the range further than its plan does. The shortest runs lose the least. */
static void fit_into_budget(struct job *job, size_t budget)
{
	budget = MAX(budget, job->survey.mappings.count);
	for (uint64_t shortest = 2; job->wanted.map.count && mappings_afterwards(job) > budget;
	     shortest *= 2)
		page_set_drop_shorter(&job->wanted.map, shortest);
}

/* A device would go on writing to a private page that the process no longer maps. */
static bool devices_hold_pages(const struct job *job)
{
	return job->survey.pins_pages || (job->survey.has_aio && !job->remap->paused);
}

static int load_plans(struct job *job, size_t budget, struct layerfs_error *err)
{
	const struct remap *remap = job->remap;
	int ret = remap->from ? plan_load(remap->from, &job->from_plan, err) : 0;

	if (ret == 0)
		ret = plan_load(job->target, &job->plan, err);
	if (ret < 0)
		return ret;
	/* Reading their maps has told the mount to expect a guest. */
	if (remap->to)
		control_idle(remap->to->fd);
	if (remap->to && remap->from)
		control_idle(remap->from->fd);
	job->source_fds = malloc(job->plan.sources.count * sizeof(int));
	job->fds_there = malloc(job->plan.sources.count * sizeof(int));
	if (job->source_fds)
		memset(job->source_fds, -1, job->plan.sources.count * sizeof(int));
	if (!job->source_fds || !job->fds_there ||
	    (!remap->from &&
	     plan_uniform(&job->from_plan, SOURCE_ZERO, 0, pages_in(job->target->length)) < 0) ||
	    plan_diff(&job->from_plan, &job->plan, false, &job->differing) < 0)
		return error_no_memory(err);
	plan_crop(&job->plan, remap->range.page, remap->range.count);
	/* A quarter is for the pages that are written, and stay where they are. */
	return plan_limit(&job->plan, budget - budget / 4) < 0 ? error_no_memory(err) : 0;
}

/* Does all that can wait for a disk or a remote, while the process runs. */
static int prepare(struct job *job, struct layerfs_error *err)
{
	const struct remap *remap = job->remap;
	const size_t budget = budget_beside(job->survey.mappings_outside);
	struct choice *wanted = &job->wanted;
	const page_set all = { .items = (struct page_range[]){ remap->range }, .count = 1 };
	int ret = load_plans(job, budget, err);

	if (ret == 0)
		ret = view_open(&job->view, job->target, &job->plan, remap->range, err);
	if (ret < 0)
		return ret;
	if (list_movable(job, &wanted->map) < 0 ||
	    (!devices_hold_pages(job) && page_set_unite(&wanted->compared, &all) < 0) ||
	    (!remap->to && page_set_unite(&wanted->drop, &all) < 0))
		return error_no_memory(err);
	ret = choose(job, remap->range, wanted, true, err);
	if (ret < 0)
		return ret;
	fit_into_budget(job, budget);
	/* Else the guest would wait for pages that it had, and KVM would make them private. */
	if (page_set_subtract(&wanted->drop, &wanted->map) < 0 ||
	    (remap->to ? page_set_unite(&job->resident, &wanted->map)
		       : view_inherit_cache(&job->view, &wanted->map, &job->resident)) < 0)
		return error_no_memory(err);
	return 0;
}

struct listing {
	const struct job *job;
	const page_set *map;
	call_list *calls;
};

static int list_calls_for(void *context, const struct vma *vma, struct layerfs_error *err)
{
	const struct listing *listing = context;
	const struct job *job = listing->job;
	struct page_range range = { (vma->start - job->remap->origin) / PAGE_BYTES,
				    (vma->end - vma->start) / PAGE_BYTES };
	struct composition composition = { .origin = job->remap->origin,
					   .prot = vma->prot,
					   .plan = &job->plan,
					   .file = job->target,
					   .piecewise = true,
					   .calls = listing->calls,
					   .fds = job->fds_there };
	CLEANUP(array_freep) page_set pages = { 0 };

	if (vma->shared)
		return 0;
	if (page_set_add_part(&pages, listing->map, range) < 0)
		return error_no_memory(err);
	survey_apply(&job->survey, range.page, &composition);
	return compose_pages(&composition, &pages, err);
}

static int list_window(struct job *job, call_list *calls, struct layerfs_error *err)
{
	CLEANUP(choice_free) struct choice now = { 0 };
	struct listing listing = { job, &now.map, calls };
	int ret;

	if (page_set_add_part(&now.map, &job->wanted.map, job->window) < 0 ||
	    page_set_add_part(&now.drop, &job->wanted.drop, job->window) < 0 ||
	    page_set_add_part(&now.compared, &job->wanted.compared, job->window) < 0)
		return error_no_memory(err);
	ret = choose(job, job->window, &now, false, err);
	job->replaced = now.mappings;
	/* The process may have split the runs, or made mappings of its own, since they were fitted.
	 */
	if (ret == 0 && job->mappings + plan_count_mappings(&job->plan, &now.map) <= budget_pool())
		ret = process_each_vma(job->remap->pid, address_of(job, job->window.page),
				       address_of(job, range_end(&job->window)), list_calls_for,
				       &listing, err);
	for (size_t i = 0; ret == 0 && i < now.drop.count; i++)
		if (array_push(calls,
			       (struct system_call){ SYS_madvise,
						     { address_of(job, now.drop.items[i].page),
						       now.drop.items[i].count * PAGE_BYTES,
						       MADV_DONTNEED } }) < 0)
			ret = error_no_memory(err);
	return ret;
}

struct anchor_listing {
	uint64_t start;
	call_list *calls;
};

static int list_anchor_page(void *context, const struct vma *vma, struct layerfs_error *err)
{
	const struct anchor_listing *listing = context;
	const uint64_t field = ANCHOR_START + (vma->start - listing->start) / PAGE_BYTES;

	if (vma->offset >> ANCHOR_SHIFT == field &&
	    anchor_list_page(listing->calls, vma->start, MAP_FIXED, INJECT_FIRST_FD, vma->offset) <
		    0)
		return error_no_memory(err);
	return 0;
}

/* An anchor's last page names its snapshot, so one call moves it to another. */
static int list_anchors(struct job *job, call_list *calls, struct layerfs_error *err)
{
	const struct page_range range = job->remap->range;
	struct survey *survey = &job->survey;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < survey->anchors.count; i++) {
		struct anchor_listing listing = { survey->anchors.items[i], calls };

		ret = process_each_vma(job->remap->pid, listing.start, listing.start + ANCHOR_BYTES,
				       list_anchor_page, &listing, err);
	}
	if (survey->anchors.count == 0 &&
	    (anchor_list(calls, survey->free_for_anchor, INJECT_FIRST_FD,
			 address_of(job, range.page), address_of(job, range_end(&range)),
			 range.page * PAGE_BYTES) < 0 ||
	     array_push(&survey->anchors, survey->free_for_anchor) < 0))
		return error_no_memory(err);
	return ret;
}

static int work_in_stop(void *context, const struct frozen *process, struct layerfs_error *err)
{
	CLEANUP(array_freep) call_list calls = { 0 };
	struct job *job = context;
	int ret = job->remap->paused ? 0 : device_io_check(process, err);

	if (ret == 0 && job->anchor_on)
		ret = list_anchors(job, &calls, err);
	if (ret == 0 && job->window.count)
		ret = list_window(job, &calls, err);
	return ret ?: inject_calls(process, &calls, &job->fds, job->survey.has_numa_policy, err);
}

static int stop(struct job *job, struct layerfs_error *err)
{
	int ret;

	guard_hurry(0, true);
	ret = process_while_frozen(job->remap->pid, work_in_stop, job, err);
	guard_hurry(0, false);
	return ret;
}

static int stop_for_anchor(struct job *job, const struct snapshot_file *file,
			   struct layerfs_error *err)
{
	int ret;

	job->window.count = job->fds.count = 0;
	job->anchor_on = file;
	ret = array_push(&job->fds, file->fd) < 0 ? error_no_memory(err) : stop(job, err);
	job->anchor_on = NULL;
	return ret;
}

/* The page up to which @set, from @page on, has at most @runs runs and @pages pages. */
static uint64_t reach_of(const page_set *set, uint64_t page, size_t runs, uint64_t pages)
{
	for (size_t i = page_set_find(set, page); i < set->count; i++, runs--) {
		const uint64_t start = MAX(page, set->items[i].page);
		const uint64_t count = range_end(&set->items[i]) - start;

		if (runs == 0 || count > pages)
			return runs ? start + pages : start;
		pages -= count;
	}
	return UINT64_MAX;
}

static uint64_t next_of(const page_set *set, uint64_t page)
{
	return reach_of(set, page, 0, 0);
}

static int pass_source(struct job *job, uint32_t source, struct layerfs_error *err)
{
	int fd;

	if (source == SOURCE_ZERO || job->fds_there[source])
		return 0;
	fd = open_source(job, source, err);
	if (fd < 0)
		return fd;
	job->fds_there[source] = INJECT_FIRST_FD + (int)job->fds.count;
	return array_push(&job->fds, fd) < 0 ? error_no_memory(err) : 0;
}

/* Sets the window that starts at @page, and opens its sources. */
static int open_window(struct job *job, uint64_t page, struct layerfs_error *err)
{
	const size_t factor = job->remap->paused ? PAUSED_FACTOR : 1;
	const uint64_t compared_end = reach_of(&job->wanted.compared, page, factor * STOP_PIECES,
					       factor * STOP_COMPARED_PAGES);
	const uint64_t resident_end =
		reach_of(&job->resident, page, SIZE_MAX, factor * STOP_RESIDENT_PAGES);
	const uint64_t span_end =
		MIN(page + factor * STOP_SPAN_PAGES, range_end(&job->remap->range));
	const uint64_t end = MIN(MIN(compared_end, resident_end), span_end);
	CLEANUP(array_freep) page_set map = { 0 };
	size_t pieces = 0;

	if (job->open_sources > MOST_OPEN_SOURCES)
		close_sources(job);
	memset(job->fds_there, 0, job->plan.sources.count * sizeof(int));
	job->fds.count = 0;
	job->window = (struct page_range){ page, end - page };
	if (page_set_add_part(&map, &job->wanted.map, job->window) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < map.count; i++) {
		FOR_EACH_PIECE (piece, &job->plan, &map.items[i]) {
			int ret = pass_source(job, piece.source, err);

			if (ret < 0)
				return ret;
			if (++pieces == factor * STOP_PIECES || job->fds.count == INJECT_MAX_FDS) {
				job->window.count = segment_end(&piece) - page;
				return 0;
			}
		}
	}
	return 0;
}

static int stop_for_each_window(struct job *job, struct layerfs_error *err)
{
	const pid_t pid = job->remap->pid;
	const struct choice *wanted = &job->wanted;

	for (uint64_t page = 0;; page = range_end(&job->window)) {
		int ret;

		page = MIN(next_of(&wanted->map, page), next_of(&wanted->drop, page));
		if (page == UINT64_MAX)
			return 0;
		if (!job->remap->paused)
			usleep(BETWEEN_STOPS_US);
		ret = open_window(job, page, err);
		if (ret == 0)
			ret = stop(job, err);
		if (ret < 0)
			return ret;
		job->mappings += process_count_vmas(pid, address_of(job, page),
						    address_of(job, range_end(&job->window))) -
				 job->replaced;
	}
}

/* Pages that some process has mapped stay in the cache. */
static void evict(struct job *job)
{
	const struct remap *remap = job->remap;

	view_close(&job->view);
	if (remap->from && !is_base(remap->from, &job->from_plan))
		posix_fadvise(remap->from->fd, 0, 0, POSIX_FADV_DONTNEED);
	if (remap->to)
		plan_evict(&job->plan, remap->to, !remap->from);
}

static int job_start(struct job *job, const struct remap *remap, struct layerfs_error *err)
{
	int ret = survey_take(remap->pid, remap->origin, remap->range, remap->from, &job->survey,
			      err);

	job->remap = remap;
	job->target = remap->to ?: remap->from;
	job->mappings = job->survey.mappings.count + job->survey.mappings_outside;
	return ret;
}

static int check_parkable(const struct job *job, struct layerfs_error *err)
{
	const pid_t pid = job->remap->pid;

	if (page_set_pages(&job->survey.fixed) == job->remap->range.count)
		return error_set(err, -ENOTSUP,
				 "the memory of process %d is shared, locked or in huge pages; "
				 "capture it, and restore it from the mount",
				 pid);
	if (job->survey.pins_pages)
		return error_set(err, -ENOTSUP, "process %d has pinned its memory for a device",
				 pid);
	if (devices_hold_pages(job))
		return error_set(err, -EBUSY,
				 "Linux AIO may be writing to the memory of process %d; park it "
				 "through its VMM",
				 pid);
	return 0;
}

/* Adds its anchors to those of @all. */
static int run_job(const struct remap *remap, struct survey *all, struct layerfs_error *err)
{
	CLEANUP(job_free) struct job job = { 0 };
	int ret = job_start(&job, remap, err);

	if (ret == 0 && remap->to)
		ret = check_parkable(&job, err);
	if (ret == 0)
		ret = prepare(&job, err);
	/* First, since nothing else tells of the range once its ends have moved. */
	if (ret == 0 && (remap->to || job.wanted.map.count) && job.survey.anchors.count == 0)
		ret = stop_for_anchor(&job, remap->from ?: remap->to, err);
	if (ret == 0)
		ret = stop_for_each_window(&job, err);
	if (ret == 0)
		evict(&job);
	for (size_t i = 0; ret == 0 && i < job.survey.anchors.count; i++)
		if (array_push(&all->anchors, job.survey.anchors.items[i]) < 0)
			ret = error_no_memory(err);
	return ret; /* NOLINT(clang-analyzer-unix.Malloc) */
}

struct parts {
	const struct remap *items;
	size_t count;
};

static int run_jobs(const void *context, struct layerfs_error *err)
{
	const struct parts *parts = context;
	const struct remap *first = parts->items;
	CLEANUP(job_free) struct job last = { .remap = first };
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < parts->count; i++)
		ret = run_job(&parts->items[i], &last.survey, err);
	/* All in one stop: to a capture, the parts must be of one snapshot. */
	return ret == 0 && first->from && first->to ? stop_for_anchor(&last, first->to, err) : ret;
}

static int try_job(const struct remap *remap, struct layerfs_error *err)
{
	CLEANUP(job_free) struct job job = { 0 };

	return job_start(&job, remap, err) ?: check_parkable(&job, err) ?: stop(&job, err);
}

static int try_jobs(const void *context, struct layerfs_error *err)
{
	const struct parts *parts = context;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < parts->count; i++)
		ret = try_job(&parts->items[i], err);
	return ret;
}

int remap_take_turn(pid_t pid, bool waits, struct layerfs_error *err)
{
	CLEANUP(closep) int turn = proc_open(pid, "maps", err);

	if (turn == -ENOENT || turn == -ESRCH)
		return error_set(err, -ESRCH, "there is no process %d", pid);
	if (turn >= 0 && flock(turn, LOCK_EX | (waits ? 0 : LOCK_NB)) < 0)
		return error_errno(err, "cannot wait for another remap of process %d", pid);
	return TAKE_FD(turn);
}

int remap_process(const struct remap *parts, size_t count, struct layerfs_error *err)
{
	return guard_run(parts->pid, run_jobs, &(struct parts){ parts, count }, err);
}

int remap_check(const struct remap *parts, size_t count, struct layerfs_error *err)
{
	return guard_run(parts->pid, try_jobs, &(struct parts){ parts, count }, err);
}
