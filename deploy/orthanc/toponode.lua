-- Orthanc rule for Toponode, described in docs/deploy.md. It has two independent parts:
--   * Forwarding sends each CT topogram, and nothing else, to the node.
--   * Cleanup deletes the node's own reports once they are retracted or replaced.

-- The node's `listen.ae_title`. Cleanup trusts only C-STORE requests with this calling AE title.
local NODE_AE_TITLE = "TOPONODE"
-- The node's key in Orthanc's `DicomModalities`.
local NODE_MODALITY = "toponode"

local function log(message)
  print("Toponode rule: " .. message)
end

-- Calls `action`, and logs an error instead of raising it. An error that propagates from a
-- callback can terminate Orthanc, whose heartbeat thread does not catch it.
local function call_protected(action, ...)
  local succeeded, error_message = pcall(action, ...)
  if not succeeded then log("error: " .. tostring(error_message)) end
end

-- Returns the parsed response, or nil if the resource does not exist.
local function get_json(path)
  local response = RestApiGet(path)
  return response and ParseJson(response)
end

local function post_json(path, body)
  local response = assert(RestApiPost(path, body), "POST " .. path .. " failed")
  return ParseJson(response)
end

----------------------------------------------------------------------------------------------------
-- Forwarding
--
-- Orthanc does not retry a failed job, and keeps only a short job history. A topogram therefore
-- stays in the outbox, a file with one Orthanc instance ID on each line, until the node accepts it.
-- The C-STORE runs in an asynchronous job, because Orthanc blocks HTTP requests during a callback.

local CT_IMAGE_STORAGE = "1.2.840.10008.5.1.4.1.1.2"

-- The running job's `job_id` and `instance_id`, or nil. With one job at a time, an unreachable node
-- occupies only one of Orthanc's workers.
local active_transfer

local function is_topogram(tags)
  local image_type = string.upper(tostring(tags.ImageType))
  return tags.SOPClassUID == CT_IMAGE_STORAGE and string.find(image_type, "LOCALIZER", 1, true)
end

local function get_outbox_path()
  return GetOrthancConfiguration().StorageDirectory .. "/toponode-outbox"
end

-- Returns the queued instance IDs, without the optional `excluded_id`.
local function read_outbox(excluded_id)
  local instance_ids = {}
  local file = io.open(get_outbox_path())
  if file then
    for instance_id in file:lines() do
      if instance_id ~= excluded_id then table.insert(instance_ids, instance_id) end
    end
    file:close()
  end
  return instance_ids
end

local function write_outbox(instance_ids)
  local temporary_path = get_outbox_path() .. ".new"
  local file = assert(io.open(temporary_path, "w"))
  assert(file:write(table.concat(instance_ids, "\n")))
  assert(file:close())
  assert(os.rename(temporary_path, get_outbox_path()))
end

local function start_next_transfer()
  if active_transfer then return end
  for _, instance_id in ipairs(read_outbox()) do
    if RestApiGet("/instances/" .. instance_id) then
      local request = DumpJson({ Resources = { instance_id }, Synchronous = false }, true)
      local response = RestApiPost("/modalities/" .. NODE_MODALITY .. "/store", request)
      assert(response, "cannot forward. Add '" .. NODE_MODALITY .. "' to DicomModalities.")
      active_transfer = { job_id = ParseJson(response).ID, instance_id = instance_id }
      return
    end
    write_outbox(read_outbox(instance_id)) -- The instance has been deleted.
  end
end

local function forward_if_topogram(instance_id, tags)
  if not is_topogram(tags) then return end
  local instance_ids = read_outbox(instance_id)
  table.insert(instance_ids, 1, instance_id)
  write_outbox(instance_ids)
  start_next_transfer()
end

-- Removes the instance from the outbox if the job succeeded. Otherwise moves it to the end, so that
-- an instance that always fails does not block the others.
local function finish_transfer(job_id, succeeded)
  if not active_transfer or active_transfer.job_id ~= job_id then return end
  local instance_id = active_transfer.instance_id
  active_transfer = nil
  local instance_ids = read_outbox(instance_id)
  if not succeeded then table.insert(instance_ids, instance_id) end
  write_outbox(instance_ids)
  if succeeded then start_next_transfer() end
end

----------------------------------------------------------------------------------------------------
-- Cleanup
--
-- Each decision uses only the instances that Orthanc stores for one Study Instance UID, so cleanup
-- keeps no state and can be repeated. Rejection notes and CT images are never deleted.

local MANUFACTURER = "Toponode"
local REJECTION_NOTE_SERIES_NUMBER = "9003"
local SOP_CLASS_BY_SERIES_NUMBER = {
  ["9001"] = "1.2.840.10008.5.1.4.1.1.88.33", -- Comprehensive SR
  ["9002"] = "1.2.840.10008.5.1.4.1.1.7", -- Secondary Capture
  [REJECTION_NOTE_SERIES_NUMBER] = "1.2.840.10008.5.1.4.1.1.88.59", -- Key Object Selection
}
local REJECTED_FOR_PATIENT_SAFETY = "113037"
-- This release sent one SR and one capture for each image, with no revision number.
local PER_IMAGE_RELEASE = "0.1.0"

local function has_node_attributes(tags)
  local sop_class_uid = SOP_CLASS_BY_SERIES_NUMBER[tags.SeriesNumber]
  return tags.Manufacturer == MANUFACTURER and sop_class_uid and tags.SOPClassUID == sop_class_uid
end

-- Any sender can copy the node's attributes, but Orthanc itself records this metadata. It describes
-- the stored file: an overwrite replaces it, and an ignored duplicate does not.
local function was_received_from_node(metadata)
  return metadata.Origin == "DicomProtocol"
    and metadata.RemoteAET == NODE_AE_TITLE
    and not metadata.ModifiedFrom
    and not metadata.AnonymizedFrom
end

-- Returns the instance's `id`, `tags` and `metadata` if the node created it, and otherwise nil.
local function load_node_instance(instance_id)
  local metadata = get_json("/instances/" .. instance_id .. "/metadata?expand")
  if not metadata or not was_received_from_node(metadata) then return nil end
  local tags = get_json("/instances/" .. instance_id .. "/tags?simplify")
  if not tags or not has_node_attributes(tags) then return nil end
  return { id = instance_id, tags = tags, metadata = metadata }
end

-- Orthanc stores a separate study for each Patient ID. All are searched, because after a merge the
-- node files its notes and revisions under another Patient ID than the earlier reports.
local function find_study_series(study_uid)
  local study_series = {}
  for _, resource in ipairs(post_json("/tools/lookup", study_uid)) do
    if resource.Type == "Study" then
      for _, series in ipairs(get_json(resource.Path .. "/series") or {}) do
        table.insert(study_series, series)
      end
    end
  end
  return study_series
end

-- Returns two lists: the node's reports, and its rejection notes.
local function load_node_instances(study_uid)
  local reports, notes = {}, {}
  for _, series in ipairs(find_study_series(study_uid)) do
    if SOP_CLASS_BY_SERIES_NUMBER[series.MainDicomTags.SeriesNumber] then
      for _, instance_id in ipairs(series.Instances) do
        local instance = load_node_instance(instance_id)
        if instance and instance.tags.SeriesNumber == REJECTION_NOTE_SERIES_NUMBER then
          table.insert(notes, instance)
        elseif instance then
          table.insert(reports, instance)
        end
      end
    end
  end
  return reports, notes
end

-- Searches an optional sequence of Hierarchical SOP Instance References (PS3.3 Table C.17-3).
local function has_reference(study_items, report)
  for _, study_item in ipairs(study_items or {}) do
    for _, series_item in ipairs(study_item.ReferencedSeriesSequence or {}) do
      for _, instance_item in ipairs(series_item.ReferencedSOPSequence or {}) do
        if instance_item.ReferencedSOPInstanceUID == report.tags.SOPInstanceUID then return true end
      end
    end
  end
  return false
end

local function is_rejected_by(report, note)
  local title = (note.tags.ConceptNameCodeSequence or {})[1] or {}
  return title.CodeValue == REJECTED_FOR_PATIENT_SAFETY
    and has_reference(note.tags.CurrentRequestedProcedureEvidenceSequence, report)
end

-- Counts the days from a fixed epoch. `os.time` would apply the time zone of Orthanc's host.
local function get_day_number(year, month, day)
  if month <= 2 then -- Start the year in March, so that a leap day is its last day.
    year, month = year - 1, month + 12
  end
  local leap_day_count = math.floor(year / 4) - math.floor(year / 100) + math.floor(year / 400)
  return 365 * year + leap_day_count + math.floor((153 * (month - 3) + 2) / 5) + day
end

-- Returns Content Date and Time in UTC seconds from a fixed epoch, or nil if the report states no
-- UTC offset. De-identified reports and those of releases before 0.3.0 state none.
local function get_content_time(report)
  local tags = report.tags
  local year, month, day = string.match(tags.ContentDate or "", "^(%d%d%d%d)(%d%d)(%d%d)")
  local hour, minute, second = string.match(tags.ContentTime or "", "^(%d%d)(%d%d)(%d%d%.?%d*)")
  local sign, offset_hours, offset_minutes =
    string.match(tags.TimezoneOffsetFromUTC or "", "^([+-])(%d%d)(%d%d)")
  if not (year and hour and sign) then return nil end
  local day_number = get_day_number(tonumber(year), tonumber(month), tonumber(day))
  local local_minutes = (day_number * 24 + tonumber(hour)) * 60 + tonumber(minute)
  local offset = tonumber(sign .. offset_hours) * 60 + tonumber(sign .. offset_minutes)
  return (local_minutes - offset) * 60 + tonumber(second)
end

local function get_revision_number(report)
  return 1000 - tonumber(report.tags.InstanceNumber)
end

-- Compares two revisions of one series. A node that was restored from a backup reuses revision
-- numbers, so the number alone does not identify the newer revision.
local function is_older_revision(report, other)
  local revision, other_revision = get_revision_number(report), get_revision_number(other)
  local time, other_time = get_content_time(report), get_content_time(other)
  local has_times = time and other_time
  if revision ~= other_revision then
    -- A lower number with a later time results from a restore or from a clock step. The two cannot
    -- be distinguished, so both reports are kept.
    return revision < other_revision and not (has_times and time > other_time)
  end
  if has_times then return time < other_time end
  return report.metadata.ReceptionDate < other.metadata.ReceptionDate
end

-- Compares patients as the node does: by Patient ID and issuer, or by name if the ID is blank.
local function has_same_patient(report, other)
  local function is_equal(keyword)
    return (report.tags[keyword] or "") == (other.tags[keyword] or "")
  end
  local has_patient_id = (report.tags.PatientID or "") ~= ""
  return is_equal("PatientID")
    and is_equal("IssuerOfPatientID")
    and (has_patient_id or is_equal("PatientName"))
end

local function is_replaced_by(report, other)
  if other.tags.SOPClassUID ~= report.tags.SOPClassUID then return false end
  if other.tags.SoftwareVersions == PER_IMAGE_RELEASE then return false end
  if has_reference(other.tags.PredecessorDocumentsSequence, report) then return true end
  if report.tags.SoftwareVersions == PER_IMAGE_RELEASE then
    return has_same_patient(report, other)
  end
  return other.tags.SeriesInstanceUID == report.tags.SeriesInstanceUID
    and is_older_revision(report, other)
end

-- Deletes each of `reports` for which `is_obsolete(report, cause)` holds with one of `causes`.
-- A deleted report is not used as a cause, so reports can never all replace each other.
local function delete_matching_reports(reports, causes, is_obsolete, reason)
  for _, report in ipairs(reports) do
    for _, cause in ipairs(causes) do
      local are_stored = not report.is_deleted and not cause.is_deleted
      if are_stored and report ~= cause and is_obsolete(report, cause) then
        report.is_deleted = true
        if RestApiDelete("/instances/" .. report.id) then
          local report_uid, cause_uid = report.tags.SOPInstanceUID, cause.tags.SOPInstanceUID
          log(string.format("deleted report %s, %s by %s", report_uid, reason, cause_uid))
        end
      end
    end
  end
end

-- After a merge, an SR can replace one in another series. A capture lists no predecessors, so it is
-- matched by the SR of its own revision, with which it shares its Content Date and Time.
local function is_capture_of_replaced_sr(report, successor, reports)
  if report.tags.Modality ~= "OT" or report.tags.SoftwareVersions == PER_IMAGE_RELEASE then
    return false
  end
  for _, sr in ipairs(reports) do
    local is_same_revision = sr.tags.InstanceNumber == report.tags.InstanceNumber
      and sr.tags.ContentTime == report.tags.ContentTime
      and sr.tags.ContentDate == report.tags.ContentDate
      and has_same_patient(sr, report)
    if
      is_same_revision
      and sr.tags.SeriesInstanceUID ~= successor.tags.SeriesInstanceUID
      and has_reference(successor.tags.PredecessorDocumentsSequence, sr)
    then
      return true
    end
  end
  return false
end

local function delete_obsolete_reports(study_uid)
  local reports, notes = load_node_instances(study_uid)
  delete_matching_reports(reports, notes, is_rejected_by, "rejected")
  delete_matching_reports(reports, reports, function(report, successor)
    return is_replaced_by(report, successor) or is_capture_of_replaced_sr(report, successor, reports)
  end, "replaced")
end

local function clean_study_if_node_instance(tags)
  if has_node_attributes(tags) then delete_obsolete_reports(tags.StudyInstanceUID) end
end

-- Cleans the studies whose reports arrived before this rule was installed, or whose callbacks were
-- lost when Orthanc stopped. A study with only one SR and one capture needs no further request.
local function clean_all_studies()
  local instance_counts, study_ids = {}, {}
  for series_number in pairs(SOP_CLASS_BY_SERIES_NUMBER) do
    local query = { Manufacturer = MANUFACTURER, SeriesNumber = series_number }
    local request = DumpJson({ Level = "Series", Query = query, Expand = true }, true)
    for _, series in ipairs(post_json("/tools/find", request)) do
      local key = series.ParentStudy .. " " .. series_number
      instance_counts[key] = (instance_counts[key] or 0) + #series.Instances
      if instance_counts[key] > 1 or series_number == REJECTION_NOTE_SERIES_NUMBER then
        study_ids[series.ParentStudy] = true
      end
    end
  end
  for study_id in pairs(study_ids) do
    local study = get_json("/studies/" .. study_id)
    if study then call_protected(delete_obsolete_reports, study.MainDicomTags.StudyInstanceUID) end
  end
end

----------------------------------------------------------------------------------------------------
-- Orthanc's callbacks

function Initialize()
  call_protected(start_next_transfer)
  call_protected(clean_all_studies)
end

function OnStoredInstance(instance_id, tags)
  call_protected(forward_if_topogram, instance_id, tags)
  call_protected(clean_study_if_node_instance, tags)
end

function OnJobSuccess(job_id)
  call_protected(finish_transfer, job_id, true)
end

function OnJobFailure(job_id)
  call_protected(finish_transfer, job_id, false)
end

-- Retries forwarding. Orthanc has no heartbeat before 1.11.1, so a stable series also retries.
function OnHeartBeat()
  call_protected(start_next_transfer)
end

OnStableSeries = OnHeartBeat
