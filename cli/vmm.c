#include "cli/vmm.h"

#include <inttypes.h>
#include <string.h>

#include "cli/output.h"
#include "cli/store.h"
#include "support/text.h"

typedef ARRAY(struct layerfs_vmm_region) region_list;

/* Blanks around it are how ps prints one. */
static bool parse_pid(const char *text, int32_t *pid)
{
	char *rest;
	const long number = strtol(text, &rest, 10);

	*pid = (int32_t)number;
	return number > 0 && number == *pid && rest[strspn(rest, " \t\r\n")] == '\0';
}

/* Takes a decimal or 0x number of whole pages off @text, and the @end that must follow it. */
static bool take_pages(const char **text, char end, uint64_t *bytes)
{
	char *rest;

	*bytes = strtoull(*text, &rest, strncmp(*text, "0x", 2) == 0 ? 16 : 10);
	if (**text < '0' || **text > '9' || *rest != end || *bytes % LAYERFS_PAGE_SIZE != 0 ||
	    *bytes > INT64_MAX)
		return false;
	*text = rest + 1;
	return true;
}

static int parse_regions(const struct invocation *call, region_list *regions,
			 struct layerfs_error *err)
{
	const char *text;

	for (size_t i = 0; (text = option_value_at(call, "region", i)); i++) {
		const char *rest = text;
		struct layerfs_vmm_region region;

		if (!take_pages(&rest, ':', &region.address) ||
		    !take_pages(&rest, ':', &region.offset) ||
		    !take_pages(&rest, '\0', &region.length) || region.length == 0)
			return usage_error(err,
					   "--region takes ADDRESS:OFFSET:LENGTH, in multiples of "
					   "%d, not '%s'",
					   LAYERFS_PAGE_SIZE, text);
		if (array_push(regions, region) < 0)
			return error_no_memory(err);
	}
	return 0;
}

int open_vmm(const struct invocation *call, struct opened_vmm *opened, struct layerfs_error *err)
{
	const char *pid = option_value(call, "pid"), *qmp = option_value(call, "qmp"),
		   *firecracker = option_value(call, "firecracker");
	CLEANUP(array_freep) region_list regions = { 0 };
	struct layerfs_vmm_options options = { .socket = qmp ?: firecracker };
	int ret;

	if (!!pid + !!qmp + !!firecracker != 1)
		return usage_error(err,
				   "give either --pid PID or --qmp SOCKET or --firecracker SOCKET");
	if (!pid && option_given(call, "region"))
		return usage_error(err, "--region goes with --pid; a VMM tells where its RAM is");
	if (pid && !parse_pid(pid, &options.pid))
		return usage_error(err, "--pid takes the number of one process, not '%s'", pid);
	ret = parse_regions(call, &regions, err);
	options.kind = pid ? LAYERFS_VMM_PROCESS : qmp ? LAYERFS_VMM_QEMU : LAYERFS_VMM_FIRECRACKER;
	options.regions = regions.items;
	options.region_count = regions.count;
	return ret ?: layerfs_vmm_open(&options, &opened->vmm, err);
}

static int choose_store(const struct invocation *call, const struct layerfs_vmm_origin *origin,
			const char *usual, const char **path, struct layerfs_error *err)
{
	if (call->store || !origin->file)
		return 0;
	if (!origin->store)
		return error_set(err, -ENOENT,
				 "process %" PRId64 " maps %s from no layerfs mount that is known "
				 "here; name its store with --store",
				 origin->pid, origin->file);
	*path = origin->store;
	if (environment("LAYERFS_STORE") && (!usual || strcmp(usual, *path) != 0))
		print_note(call, "capturing into %s, which the guest was restored from", *path);
	return 0;
}

int open_vmm_store(const struct invocation *call, struct opened_vmm *opened,
		   struct layerfs_error *err)
{
	const struct layerfs_store_options as_it_is = { .flags = LAYERFS_STORE_NO_CREATE };
	struct layerfs_store *usual = NULL;
	const char *usual_path = layerfs_store_open_with(call->store, &as_it_is, &usual, NULL) == 0
					 ? layerfs_store_path(usual)
					 : NULL;
	struct invocation chosen = *call;
	struct command command = *call->command;
	struct layerfs_vmm_origin origin;
	int ret = layerfs_vmm_origin(opened->vmm, usual_path, &origin, err)
			  ?: choose_store(call, &origin, usual_path, &chosen.store, err);

	layerfs_store_close(usual);
	if (ret < 0)
		return ret;
	/* A store that is not there has no parent. */
	if (origin.file)
		command.missing_store = MISSING_STORE_FAILS;
	chosen.command = &command;
	/* A mount that can be asked fetches what its lazy snapshot lacks, with its own credentials.
	 */
	return origin.mount && !option_given(call, "parent")
		       ? open_store(&chosen, &opened->store, err)
		       : open_fetching_store(&chosen, &opened->store, err);
}

void opened_vmm_close(struct opened_vmm *opened)
{
	layerfs_vmm_close(opened->vmm);
	layerfs_store_close(opened->store);
}
