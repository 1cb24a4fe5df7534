#include "vmm-glue/capture/qmp.h"

#include <string.h>

/* A monitor that is free greets at once. */
#define GREETING_SECONDS 5

/* -EAGAIN until a whole message is there. It ends with a line, but may span several. */
static int take_message(struct qmp *qmp, json_t **message)
{
	char *text = qmp->monitor->unread.items;
	const char *line_end = text ? memrchr(text, '\n', qmp->monitor->unread.count) : NULL;
	json_error_t parsed;

	if (!line_end)
		return -EAGAIN;
	*message = json_loadb(text, (size_t)(line_end - text), JSON_DISABLE_EOF_CHECK, &parsed);
	if (!*message)
		return json_error_code(&parsed) == json_error_premature_end_of_input ? -EAGAIN
										     : -EPROTO;
	monitor_consume(qmp->monitor, (size_t)parsed.position);
	return 0;
}

static int next_message(struct qmp *qmp, uint64_t deadline, json_t **message)
{
	int ret;

	while ((ret = take_message(qmp, message)) == -EAGAIN) {
		ret = monitor_receive(qmp->monitor, deadline);
		if (ret < 0)
			return ret;
	}
	if (ret == 0 && strcmp(qmp_text(*message, "event"), "RESUME") == 0)
		qmp->resumes++;
	return ret;
}

static int await_reply(struct qmp *qmp, json_t **reply)
{
	const uint64_t deadline = monitor_deadline(MONITOR_REPLY_SECONDS);

	for (;;) {
		int ret = next_message(qmp, deadline, reply);

		if (ret < 0 || json_integer_value(json_object_get(*reply, "id")) == qmp->last_id)
			return ret;
		json_decref(TAKE_PTR(*reply));
	}
}

static int call(struct qmp *qmp, const char *command, json_t *arguments, int fd, json_t **result,
		struct layerfs_error *err)
{
	json_auto_t *reply = NULL;
	json_auto_t *request = json_pack("{s:s, s:I, s:o*}", "execute", command, "id",
					 ++qmp->last_id, "arguments", arguments);
	CLEANUP(freep) char *text = json_dumps(request, JSON_COMPACT);
	int ret = text ? monitor_send(qmp->monitor, text, fd) : -ENOMEM;

	if (ret == 0)
		ret = await_reply(qmp, &reply);
	if (ret < 0)
		return error_cause(err, ret, "%s: QEMU did not answer %s", qmp->monitor->path,
				   command);
	if (!json_object_get(reply, "return"))
		return error_set(err, -EREMOTEIO, "%s: QEMU refused %s: %s", qmp->monitor->path,
				 command, qmp_text(json_object_get(reply, "error"), "desc"));
	if (result)
		*result = json_incref(json_object_get(reply, "return"));
	return 0;
}

int qmp_call(struct qmp *qmp, const char *command, json_t *arguments, json_t **result,
	     struct layerfs_error *err)
{
	return call(qmp, command, arguments, -1, result, err);
}

int qmp_call_with_fd(struct qmp *qmp, const char *command, int fd, json_t **result,
		     struct layerfs_error *err)
{
	return call(qmp, command, NULL, fd, result, err);
}

int qmp_ask_human(struct qmp *qmp, const char *command, char **output, struct layerfs_error *err)
{
	json_auto_t *result = NULL;
	int ret = qmp_call(qmp, "human-monitor-command",
			   json_pack("{s:s}", "command-line", command), &result, err);

	if (ret < 0)
		return ret;
	*output = strdup(json_is_string(result) ? json_string_value(result) : "");
	return *output ? 0 : error_no_memory(err);
}

const char *qmp_text(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}

/* What QEMU still had to say to its last client may come first. */
static int await_greeting(struct qmp *qmp)
{
	const uint64_t deadline = monitor_deadline(GREETING_SECONDS);

	for (;;) {
		json_auto_t *message = NULL;
		int ret = next_message(qmp, deadline, &message);

		if (ret < 0 || json_object_get(message, "QMP"))
			return ret;
	}
}

static int explain_no_greeting(const char *path, int ret, struct layerfs_error *err)
{
	if (ret == -ETIMEDOUT || ret == -EAGAIN)
		return error_set(
			err, -EBUSY,
			"%s: QEMU does not greet; a monitor serves one client at a time, so "
			"close the other one or give QEMU a second -qmp socket",
			path);
	if (ret == -EPROTO)
		return error_set(
			err, ret,
			"%s does not speak QMP; give the socket of QEMU's -qmp option, not "
			"of -monitor or -serial",
			path);
	return error_cause(err, ret, "cannot connect to QEMU's -qmp socket at %s", path);
}

int qmp_begin(struct qmp *qmp, struct layerfs_error *err)
{
	int ret = await_greeting(qmp);

	return ret < 0 ? explain_no_greeting(qmp->monitor->path, ret, err)
		       : qmp_call(qmp, "qmp_capabilities", NULL, NULL, err);
}

int qmp_connect(struct qmp *qmp, const char *path, struct layerfs_error *err)
{
	int ret = monitor_connect(qmp->monitor, path);

	return ret < 0 ? explain_no_greeting(path, ret, err) : qmp_begin(qmp, err);
}
