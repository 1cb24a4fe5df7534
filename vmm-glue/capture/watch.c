#include "vmm-glue/capture/watch.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "vmm-glue/capture/monitor.h"
#include "vmm-glue/capture/stored_pages.h"
#include "vmm-glue/process/device_io.h"
#include "vmm-glue/process/pages.h"
#include "vmm-glue/remap/guard.h"
#include "vmm-glue/remap/inject.h"
#include "vmm-glue/remap/remap.h"
#include "vmm-glue/remap/survey.h"

/* UFFD_FEATURE_WP_ASYNC, which older headers lack. */
#define FEATURE_ASYNC_PROTECTION (1U << 15)
/* For which nobody needs a right. No fault ever reaches it. */
#define USERFAULTFD_FLAGS (O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY)

static bool enable(int userfaultfd)
{
	struct uffdio_api api = { .api = UFFD_API,
				  .features =
					  FEATURE_ASYNC_PROTECTION | UFFD_FEATURE_EVENT_REMOVE };

	return userfaultfd >= 0 && ioctl(userfaultfd, UFFDIO_API, &api) == 0;
}

/* A device that has pinned a page writes to it whatever its protection. */
static bool is_possible(const struct guest_ram *ram)
{
	const struct region *first = &ram->regions.items[0];
	CLEANUP(closep) int own = (int)syscall(SYS_userfaultfd, USERFAULTFD_FLAGS);
	CLEANUP(survey_free) struct survey survey = { 0 };

	return enable(own) &&
	       survey_take(ram->pid, first->address - first->page * PAGE_BYTES,
			   (struct page_range){ first->page, first->count }, NULL, &survey,
			   NULL) == 0 &&
	       !survey.pins_pages && !survey.has_aio;
}

struct protection {
	const struct guest_ram *ram;
	int to_holder;
};

/* A thread stops only once its direct I/O is done, so none is under way here. */
static int protect_frozen(void *context, const struct frozen *process, struct layerfs_error *err)
{
	const struct protection *protection = context;
	const region_list *regions = &protection->ram->regions;
	const struct system_call create = { SYS_userfaultfd, { USERFAULTFD_FLAGS } };
	CLEANUP(closep)
	int userfaultfd =
		device_io_pins_pages(process) ? -EBUSY : inject_open(process, &create, err);
	int ret = enable(userfaultfd) ? 0 : -ENOTSUP;

	for (size_t i = 0; ret == 0 && i < regions->count; i++) {
		const struct region *region = &regions->items[i];
		struct uffdio_register request = { { region->address, region->count * PAGE_BYTES },
						   UFFDIO_REGISTER_MODE_WP,
						   0 };

		ret = ioctl(userfaultfd, UFFDIO_REGISTER, &request) < 0
			      ? negative_errno()
			      : process_protect_pages(process->pid, region->address, region->count);
	}
	return ret
		       ?: monitor_send(&(struct monitor){ .fd = protection->to_holder }, "-",
				       userfaultfd);
}

static int protect(const void *context, struct layerfs_error *err)
{
	struct protection protection = *(const struct protection *)context;

	return process_while_frozen(protection.ram->pid, protect_frozen, &protection, err);
}

/*
 * In a child, where no Ctrl-Z reaches: keeps the userfaultfd until our end of @channel closes, or
 * the process is about to drop a page. The kernel would keep that page's protection for the next
 * one in its place, which has other bytes. The process waits until we are gone.
 */
static _Noreturn void hold(int channel)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	struct pollfd ends[] = { { .events = POLLIN }, { channel, POLLIN, 0 } };
	sigset_t all;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	setsid();
	if (recvmsg(channel, &message, 0) > 0 && CMSG_FIRSTHDR(&message)) {
		memcpy(&ends[0].fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(int));
		poll(ends, ARRAY_SIZE(ends), -1);
		close(ends[0].fd); /* before our share of the turn */
	}
	_exit(0);
}

static bool start_holder(struct watch *watch)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return false;
	watch->holder = fork();
	if (watch->holder == 0) {
		close(ends[1]);
		hold(ends[0]);
	}
	close(ends[0]);
	watch->to_holder = ends[1];
	if (watch->holder < 0)
		close(ends[1]);
	return watch->holder > 0;
}

void watch_begin(struct watch *watch, const struct guest_ram *ram, const struct stack *parent)
{
	/* A remap passes over watched pages, and a second watch would protect written ones anew. */
	CLEANUP(closep) int turn = remap_take_turn(ram->pid, false, NULL);

	if (turn < 0 || !is_possible(ram) || !start_holder(watch))
		return;
	watch->turn = TAKE_FD(turn);
	if (guard_run(ram->pid, protect, &(struct protection){ ram, watch->to_holder }, NULL) < 0 ||
	    array_reserve(&watch->regions, ram->regions.count) < 0) {
		watch_end(watch);
		return;
	}
	for (size_t i = 0; i < ram->regions.count; i++) {
		const struct region *region = &ram->regions.items[i];
		CLEANUP(array_freep) page_set protected = { 0 };

		watch->regions.items[watch->regions.count++] = *region;
		if (process_protected_pages(ram->pid, region->address, region->page, region->count,
					    &protected) == 0)
			stored_pages_find(ram->pid, region, parent, &protected, &watch->equal);
	}
}

int watch_find_stored(const struct watch *watch, const struct guest_ram *ram, page_set *pages)
{
	const region_list *regions = &watch->regions;

	if (regions->count == 0 || regions->count != ram->regions.count ||
	    memcmp(regions->items, ram->regions.items, regions->count * sizeof(*regions->items)) !=
		    0)
		return 0;
	for (size_t i = 0; i < regions->count; i++)
		if (process_protected_pages(ram->pid, regions->items[i].address,
					    regions->items[i].page, regions->items[i].count,
					    pages) == -ENOMEM)
			return -ENOMEM;
	return page_set_intersect(pages, &watch->equal);
}

void watch_end(struct watch *watch)
{
	if (watch->holder > 0) {
		shutdown(watch->to_holder, SHUT_RDWR);
		close(watch->to_holder);
		TEMP_FAILURE_RETRY(waitpid(watch->holder, NULL, 0));
		close(watch->turn);
	}
	free(watch->regions.items);
	free(watch->equal.items);
	*watch = (struct watch){ 0 };
}
