#include "Support/JsonFields.h"

#include "formats/Error.h"

#include <cmath>

using nlohmann::json;

namespace gpipe {

json parseJson(std::string_view text, const std::string &fileName) {
  constexpr int kDeepest = 64;
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    throw Error(quote(fileName), " is in UTF-16; save it as UTF-8");
  std::vector<std::set<std::string>> keys;
  auto check = [&](int depth, json::parse_event_t event, const json &parsed) {
    if (depth > kDeepest)
      throw Error(quote(fileName), " nests more than ", kDeepest, " levels deep");
    if (event == json::parse_event_t::object_start)
      keys.emplace_back();
    if (event == json::parse_event_t::object_end)
      keys.pop_back();
    if (event == json::parse_event_t::key && !keys.back().insert(parsed.get<std::string>()).second)
      throw Error(quote(fileName), " has ", quote(parsed.get<std::string>()),
                  " twice in one object");
    return event != json::parse_event_t::object_end;
  };
  try {
    // With a callback, the library searches a list again for each object that it keeps there. So
    // the pass that checks keeps none.
    std::ignore = json::parse(text, check);
    return json::parse(text);
  } catch (const json::exception &error) {
    // Leave out the library's code for the error, and the input that it repeats.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);
    throw Error(quote(fileName),
                " is not valid JSON: ", cause.substr(0, cause.find("; last read")));
  }
}

JsonFields::JsonFields(const json &object, std::string place)
    : fields(&object), place(std::move(place)) {
  if (!object.is_object())
    fail(concat("expected an object in braces, but found a JSON ", object.type_name()));
}

const json *JsonFields::find(const std::string &key) {
  known.insert(key);
  auto field = fields->find(key);
  return field == fields->end() ? nullptr : &*field;
}

std::optional<std::string> JsonFields::text(const std::string &key) {
  const json *field = find(key);
  if (!field)
    return std::nullopt;
  if (!field->is_string())
    fail(concat(quote(key), " must be text in quotes"));
  std::string text = field->get<std::string>();
  text.erase(text.find_last_not_of(' ') + 1);
  return text.erase(0, text.find_first_not_of(' '));
}

std::optional<bool> JsonFields::boolean(const std::string &key) {
  const json *field = find(key);
  if (!field)
    return std::nullopt;
  if (!field->is_boolean())
    fail(concat(quote(key), " must be true or false"));
  return field->get<bool>();
}

std::optional<double> JsonFields::number(const std::string &key, double least, double most) {
  const json *field = find(key);
  if (!field)
    return std::nullopt;
  if (!field->is_number() || field->get<double>() < least || field->get<double>() > most)
    fail(concat(quote(key), " must be a number from ", least, " to ", most));
  return field->get<double>();
}

std::optional<int64_t> JsonFields::integer(const std::string &key, int64_t least, int64_t most) {
  const json *field = find(key);
  if (!field)
    return std::nullopt;
  double value = field->is_number() ? field->get<double>() : NAN;
  if (value != std::floor(value) || value < static_cast<double>(least) ||
      value > static_cast<double>(most))
    fail(concat(quote(key), " must be a whole number from ", least, " to ", most));
  return field->get<int64_t>();
}

std::optional<JsonFields> JsonFields::object(const std::string &key) {
  const json *field = find(key);
  if (!field)
    return std::nullopt;
  return JsonFields(*field, concat(place, ", ", key));
}

std::vector<JsonFields> JsonFields::objects(const std::string &key) {
  const json *field = find(key);
  if (!field)
    return {};
  if (!field->is_array() || field->empty())
    fail(concat(quote(key), " must be a list of one or more objects"));
  std::vector<JsonFields> items;
  for (const json &item : *field)
    items.emplace_back(item, concat(place, ", ", key, "[", items.size(), "]"));
  return items;
}

void JsonFields::rejectOthers() const {
  for (const auto &field : fields->items())
    if (!known.contains(field.key()))
      fail(concat("unknown field ", quote(field.key()), "; the fields here are ",
                  join(known, std::identity())));
}

void JsonFields::fail(const std::string &problem) const { throw Error(place, ": ", problem); }

} // namespace gpipe
