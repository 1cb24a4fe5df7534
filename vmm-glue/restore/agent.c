#include "vmm-glue/restore/agent.h"

#include <time.h>

#include "support/text.h"

#define AGENT_PORT "org.qemu.guest_agent.0"
#define AGENT_SECONDS 5

static bool is_listening(struct qmp *qmp, const char *chardev)
{
	json_auto_t *list = NULL;

	qmp_call(qmp, "query-chardev", NULL, &list, NULL);
	for (size_t i = 0; i < json_array_size(list); i++) {
		const json_t *entry = json_array_get(list, i);

		if (strcmp(qmp_text(entry, "label"), chardev) == 0)
			return json_is_true(json_object_get(entry, "frontend-open")) &&
			       string_starts(qmp_text(entry, "filename"), "disconnected:unix:");
	}
	return false;
}

/* The byte 0xff makes the agent forget half a request. */
static int tell_time(struct monitor *agent)
{
	const uint64_t deadline = monitor_deadline(AGENT_SECONDS);
	struct timespec now;
	char request[128];
	int ret;

	clock_gettime(CLOCK_REALTIME, &now);
	snprintf(request, sizeof(request),
		 "\xff{\"execute\":\"guest-set-time\",\"arguments\":{\"time\":%lld%09ld}}\n",
		 (long long)now.tv_sec, now.tv_nsec);
	ret = monitor_send(agent, request, -1);
	while (ret == 0 && !strstr(agent->unread.items ?: "", "\"return\""))
		ret = monitor_receive(agent, deadline);
	return ret;
}

int agent_set_time(struct qmp *qmp, const struct command_line *line, struct layerfs_error *err)
{
	const struct qemu_option *port = command_line_find(line, "device", "name", AGENT_PORT);
	const char *id = port ? option_field(port, "chardev") : "";
	const struct qemu_option *chardev = command_line_find(line, "chardev", "id", id);
	CLEANUP(monitor_close) struct monitor agent = { .fd = -1 };
	int ret;

	if (!chardev || !*option_field(chardev, "path") || !is_listening(qmp, id))
		return 0;
	ret = monitor_connect(&agent, option_field(chardev, "path")) ?: tell_time(&agent);
	return ret < 0 ? error_cause(err, ret, "the guest agent did not set the clock") : 0;
}
