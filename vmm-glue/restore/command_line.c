#include "vmm-glue/restore/command_line.h"

#include <fnmatch.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/text.h"

/* A list is written as a key that repeats. Here, each has this and its position at the end. */
#define REPEAT_MARK "#"

static bool matches_any(const char *word, const char *const *patterns)
{
	while (*patterns && fnmatch(*patterns, word, 0) != 0)
		patterns++;
	return *patterns;
}

static bool is_flag(const char *name)
{
	static const char *const flags[] = {
		"[hSs]",       "help",	    "version",	       "mem-prealloc", "audio-help",
		"snapshot",    "usb",	    "nographic",       "portrait",     "full-screen",
		"win2k-hack",  "no-*",	    "singlestep",      "preconfig",    "enable-*",
		"xen-attach",  "daemonize", "only-migratable", "nodefaults",   "async-teardown",
		"semihosting", "old-param", "perfmap",	       "jitdump",      "xen-domid-restrict",
		NULL,
	};

	return matches_any(name, flags);
}

/* The key that a value may leave out at its start; NULL if the value is no list of fields. */
static const char *first_key(const char *name)
{
	static const char *const keys[][2] = {
		{ "machine", "type" },	  { "m", "size" },	  { "object", "qom-type" },
		{ "numa", "type" },	  { "device", "driver" }, { "blockdev", "driver" },
		{ "chardev", "backend" }, { "drive", "" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		if (strcmp(keys[i][0], name) == 0)
			return keys[i][1];
	return NULL;
}

static void set_field(struct command_line *line, json_t *fields, const char *key, const char *value)
{
	line->lacks_memory |=
		!key || !value ||
		json_object_set_new_nocheck(fields, key, json_string_nocheck(value)) < 0;
}

static void flatten(struct command_line *line, json_t *fields, const char *path, json_t *value)
{
	CLEANUP(freep) char *text = NULL;
	const char *key;
	json_t *member;

	json_object_foreach (value, key, member) {
		CLEANUP(freep) char *longer = string_format("%s%s%s", path, *path ? "." : "", key);

		line->lacks_memory |= !longer;
		if (longer)
			flatten(line, fields, longer, member);
	}
	for (size_t i = 0; i < json_array_size(value); i++) {
		CLEANUP(freep) char *again = string_format("%s" REPEAT_MARK "%zu", path, i);

		line->lacks_memory |= !again;
		if (again)
			flatten(line, fields, again, json_array_get(value, i));
	}
	if (json_is_string(value))
		set_field(line, fields, path, json_string_value(value));
	else if (json_is_boolean(value))
		set_field(line, fields, path, json_is_true(value) ? "on" : "off");
	else if (json_is_number(value))
		text = json_dumps(value, JSON_ENCODE_ANY);
	if (json_is_number(value))
		set_field(line, fields, path, text);
}

/* "KEY=VALUE,...", in which two commas stand for one. */
static void parse_list(struct command_line *line, json_t *fields, const char *text,
		       const char *first)
{
	CLEANUP(freep) char *item = malloc(strlen(text) + 1);

	line->lacks_memory |= !item;
	for (; item && *text; first = "") {
		char *end = item, *value;

		while (*text && (*text++ != ',' || (*text == ',' && text++)))
			*end++ = text[-1];
		*end = '\0';
		value = strchr(item, '=');
		if (value)
			*value++ = '\0';
		if (!value && *first)
			set_field(line, fields, first, item);
		else if (*item)
			set_field(line, fields, item, value ? value : "on");
	}
} /* NOLINT(clang-analyzer-unix.Malloc) */

static void push(struct command_line *line, struct qemu_option option)
{
	if (option.fields && array_push(&line->options, option) == 0)
		return;
	json_decref(option.fields);
	line->lacks_memory = true;
}

static size_t parse_option(struct command_line *line, char *const *words)
{
	struct qemu_option option = { "hda", words, 1, json_object(), false, false };
	const char *value = words[0];

	if (*words[0] == '-') {
		option.name = words[0] + (words[0][1] == '-' ? 2 : 1);
		value = is_flag(option.name) ? NULL : words[1];
		option.word_count += value != NULL;
	}
	if (strcmp(option.name, "M") == 0)
		option.name = "machine";
	if (value && !first_key(option.name)) {
		set_field(line, option.fields, WHOLE_VALUE, value);
	} else if (value && *value == '{') {
		json_auto_t *object = json_loads(value, 0, NULL);

		flatten(line, option.fields, "", object);
	} else if (value) {
		parse_list(line, option.fields, value, first_key(option.name));
	}
	push(line, option);
	return option.word_count;
}

void command_line_parse(struct command_line *line, char *const *argv)
{
	size_t count = 0;

	while (argv[count] && !string_starts(basename(argv[count]), "qemu-system-"))
		count++;
	if (!argv[count] || !argv[count + 1] || strstr(basename(argv[0]), "kvm"))
		count = 0;
	push(line, (struct qemu_option){ "", argv, ++count, json_object(), false, false });
	while (argv[count])
		count += parse_option(line, argv + count);
}

void command_line_free(struct command_line *line)
{
	for (size_t i = 0; i < line->options.count; i++)
		json_decref(line->options.items[i].fields);
	free(line->options.items);
}

static void put_value(FILE *out, json_t *fields)
{
	const char *key, *separator = "";
	json_t *value;

	json_object_foreach (fields, key, value) {
		fprintf(out, "%s%.*s%s", TAKE_VALUE(separator, ","), (int)strcspn(key, REPEAT_MARK),
			key, *key ? "=" : "");
		for (const char *at = json_string_value(value); *at; at++)
			fwrite(*at == ',' && *key ? ",," : at, 1, *at == ',' && *key ? 2 : 1, out);
	}
	fputc('\0', out);
}

/* Returns how many words that was. */
static size_t put_option(FILE *out, const struct qemu_option *option)
{
	if (!option->is_changed) {
		for (size_t i = 0; i < option->word_count; i++)
			fwrite(option->words[i], 1, strlen(option->words[i]) + 1, out);
		return option->word_count;
	}
	fprintf(out, "-%s%c", option->name, '\0');
	if (json_object_size(option->fields) == 0)
		return 1;
	put_value(out, option->fields);
	return 2;
}

int command_line_words(const struct command_line *line, char ***argv)
{
	CLEANUP(freep) char *text = NULL;
	size_t len, count = 0;
	FILE *out = open_memstream(&text, &len);
	bool failed;
	char *word;

	if (!out)
		return -ENOMEM;
	FOR_EACH_OPTION (option, line, NULL)
		count += put_option(out, option);
	failed = ferror(out) || line->lacks_memory;
	if (fclose(out) != 0 || failed || !(*argv = malloc((count + 1) * sizeof(**argv) + len)))
		return -ENOMEM;
	word = memcpy(*argv + count + 1, text, len);
	for (size_t i = 0; i < count; i++, word += strlen(word) + 1)
		(*argv)[i] = word;
	(*argv)[count] = NULL;
	return 0;
}

struct qemu_option *command_line_next(const struct command_line *line,
				      const struct qemu_option *option, const char *name)
{
	for (size_t i = option ? (size_t)(option - line->options.items) + 1 : 0;
	     i < line->options.count; i++) {
		struct qemu_option *next = &line->options.items[i];

		if (!next->is_dropped && (!name || strcmp(next->name, name) == 0))
			return next;
	}
	return NULL;
}

const char *command_line_field(const struct command_line *line, const char *name, const char *key)
{
	const char *value = "";

	FOR_EACH_OPTION (option, line, name)
		value = json_string_value(json_object_get(option->fields, key)) ?: value;
	return value;
}

struct qemu_option *command_line_find(const struct command_line *line, const char *name,
				      const char *key, const char *value)
{
	FOR_EACH_OPTION (option, line, name)
		if (*value && strcmp(option_field(option, key), value) == 0)
			return option;
	return NULL;
}

void command_line_add(struct command_line *line, const char *name, json_t *fields)
{
	push(line, (struct qemu_option){ .name = name, .fields = fields, .is_changed = true });
}

void command_line_drop(struct command_line *line, const char *name)
{
	FOR_EACH_OPTION (option, line, name)
		option->is_dropped = true;
}

const char *option_field(const struct qemu_option *option, const char *key)
{
	return json_string_value(json_object_get(option->fields, key)) ?: "";
}

bool option_is_on(const struct qemu_option *option, const char *key)
{
	return matches_any(option_field(option, key),
			   (const char *[]){ "on", "yes", "true", "y", NULL });
}

void option_set(struct command_line *line, struct qemu_option *option, const char *key,
		const char *value)
{
	set_field(line, option->fields, key, value);
	option->is_changed = true;
}

void option_keep_only(struct qemu_option *option, const char *const *patterns)
{
	const char *key;
	json_t *value;
	void *next;

	json_object_foreach_safe (option->fields, next, key, value) {
		if (!matches_any(key, patterns))
			json_object_del(option->fields, key);
	}
	option->is_changed = true;
}
